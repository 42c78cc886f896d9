"""Experiment files, and taking their many runs through a backend."""
