"""How an agent chooses its actions, in training and in ``predict``."""
