"""The head that gives Q_task fine actions, and dimensions that depend on each other."""
