"""The path that the first release's manual or examples gave."""

from sb3_ext.experiments.sweeps.planning import *  # noqa: F403
