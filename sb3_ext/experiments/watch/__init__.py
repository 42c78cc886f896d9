"""Films of a run, in a window or as a GIF."""
