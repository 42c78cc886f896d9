"""A task with goals, under an id that a fixture can name."""

import gymnasium as gym

gym.register("Bits-v0", "stable_baselines3.common.envs:BitFlippingEnv", kwargs={"n_bits": 4})
