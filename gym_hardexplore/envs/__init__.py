"""The environments, a file each, in NumPy only. Build them with ``gymnasium.make``."""
