"""One training run: its specification, its folder, training and evaluation."""
