"""Other packages' tasks under ids, for ``other-spaces.toml`` and ``goals.toml``."""

import gymnasium as gym
from stable_baselines3.common.envs import BitFlippingEnv


class BitsWithNewGoals(BitFlippingEnv):
    """Stable-Baselines3's own task always has the goal of all ones."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.desired_goal = self.np_random.integers(2, size=len(self.desired_goal)).astype(
            self.desired_goal.dtype
        )
        return super().reset(seed=seed)


gym.register("Bits-v0", BitsWithNewGoals)
for name in ("InvalidActionEnvDiscrete", "InvalidActionEnvMultiDiscrete"):
    gym.register(f"{name}-v0", f"sb3_contrib.common.envs:{name}")
