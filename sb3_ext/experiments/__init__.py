"""Training runs, sweeps over them, and their tables and plots."""
