"""Saved files: their format versions, and the migrations that bring older ones up to date."""
