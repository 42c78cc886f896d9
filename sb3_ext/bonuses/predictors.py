"""The path that the first release's manual or examples gave."""

from sb3_ext.bonuses.approx.predictors import *  # noqa: F403
