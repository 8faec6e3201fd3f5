"""Limits on what a file may hold. Each lies well above real use, and is checked before memory or time is spent."""

MAX_PIXELS = 170_000_000  # just under where Pillow itself refuses
MAX_ASPECT = 2_000  # of an image's sides; resizing its shorter side multiplies the longer one too
MAX_VOXELS = 1 << 30  # of a volume, or values over all of an image's bands
MAX_BANDS = 4096
MAX_CLASSES = 100_000
MAX_MASK_CLASSES = 1024
MAX_UNPACKED_BYTES = 32 << 30  # of an .npz or IDX file
MAX_NESTING = 200  # which is also where the JSON parser stops
MAX_NODES = 1_000_000  # in YAML, TOML or XML, with each YAML alias counted as all that it stands for
