"""The defaults of ``BonusDQN`` that depend on its bonus, its values and its observations."""

from typing import Any

from gymnasium import spaces

from sb3_ext.agents.extractors import has_large_images
from sb3_ext.observations import check_observation_space

# What the coefficients that are left as None become, by the kind of bonus.
NO_BONUS = {"action_coef": 0.0, "bootstrap_coef": 0.0, "reward_coef": 0.0, "loop_penalty": 0.0}
PAIR_BONUS = NO_BONUS | {"action_coef": 3.0, "bootstrap_coef": 3.0, "loop_penalty": 0.2}
STATE_BONUS = NO_BONUS | {"reward_coef": 0.1, "loop_penalty": 0.1}

# With two values: the coefficients, the options of approximate RND, and the arguments of BaseDQN.
TWO_VALUE_PAIR_BONUS = PAIR_BONUS | {"action_coef": 1.0, "bootstrap_coef": 1.0}
TWO_VALUE_STATE_BONUS = STATE_BONUS | {"loop_penalty": 0.2}
TWO_VALUE_APPROX_RND = {"k": 4, "n_replayed": 1}
TWO_VALUE_DEFAULTS = {
    "learning_rate": 1e-3,
    "tau": 0.02,
    "gamma": 0.99,
    "n_steps": 8,
    "exploration_final_eps": 0.01,
    "double_q": False,
    "advantage_coef": 0.8,
    "loss": "huber",
    "recent_fraction": 0.25,
    "input_scale": 1.0,
}
NOVELTY_DEFAULTS = {"distinct_fraction": 0.5}
# Larger observations cost more to learn from, so they get fewer updates, and are easier to overfit to.
MAX_SHORT_OBSERVATION = 256
LONG_OBSERVATION_DEFAULTS = {"train_freq": 2, "input_decay": 0.2}
LARGE_IMAGE_DEFAULTS = {"batch_size": 32, "train_freq": 4, "learning_rate": 2.5e-4}


def defaults_for(space: spaces.Space) -> dict[str, Any]:
    check_observation_space(space)
    if has_large_images(space):
        return LARGE_IMAGE_DEFAULTS
    return LONG_OBSERVATION_DEFAULTS if spaces.flatdim(space) > MAX_SHORT_OBSERVATION else {}
