"""The defaults of ``BonusDQN`` that depend on its bonus, its values and its observations."""

from typing import Any

from gymnasium import spaces

from sb3_ext.bonuses.base import Bonus
from sb3_ext.bonuses.e3b import E3B
from sb3_ext.networks.extractors import has_large_images

# What an agent otherwise adds to its bonus.
ALONE = {
    "loop_penalty": 0.0,
    "revisit_penalty": 0.0,
    "first_visits_only": False,
    "denoise": False,
    "forced_tries": 0.0,
}
NO_BONUS = {"distinct_fraction": 0.0, "forced_tries": 0.0}
TWO_VALUE_APPROX_RND = {"k": 4, "n_replayed": 1}
# Larger observations cost more to learn from, so they get fewer updates, and are easier to overfit to.
MAX_SHORT_OBSERVATION = 256
LONG_OBSERVATION_DEFAULTS = {"train_freq": 2, "input_decay": 0.2}
LARGE_IMAGE_DEFAULTS = {"batch_size": 32, "train_freq": 4, "learning_rate": 2.5e-4}


def coefficients_for(bonus: Bonus | None, two_values: bool) -> dict[str, float]:
    """What the coefficients that are left as None become."""
    none = dict.fromkeys(("action_coef", "bootstrap_coef", "reward_coef", "loop_penalty"), 0.0)
    if bonus is None:
        return none
    if bonus.state_only or bonus.defines("step_reward"):
        # With 0.1, E3B does not learn DoorKey or MountainCar.
        reward_coef = 0.001 if isinstance(bonus, E3B) else 0.1
        return none | {"reward_coef": reward_coef, "loop_penalty": 0.2 if two_values else 0.1}
    optimism = 1.0 if two_values else 3.0
    return none | {"action_coef": optimism, "bootstrap_coef": optimism, "loop_penalty": 0.2}


def defaults_for(space: spaces.Space) -> dict[str, Any]:
    if has_large_images(space):
        return LARGE_IMAGE_DEFAULTS
    return LONG_OBSERVATION_DEFAULTS if spaces.flatdim(space) > MAX_SHORT_OBSERVATION else {}
