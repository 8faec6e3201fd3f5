"""Opening a user's detector, reading its heads, and merging several passes into one list of boxes."""
