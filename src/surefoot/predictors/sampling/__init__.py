"""Running a network once, or many times with dropout. Start at `sampler`; the fast paths are in `fast`."""
