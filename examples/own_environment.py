"""Your own sparse-reward task: a lock that only one of 3^12 sequences opens.

From this folder, the command line finds it too: hardexplore train approx-rnd own_environment:Lock-v0
"""

import gymnasium as gym
import numpy as np

from sb3_ext import UniqueStateVisitCallback, make_agent


class Lock(gym.Env):
    """The observation is the number of right digits so far. A wrong one ends the episode."""

    def __init__(self, length: int = 12) -> None:
        # Drawn here and not in reset(), so that every copy of the environment has the same code.
        self.code = np.random.default_rng(0).integers(3, size=length)
        self.observation_space = gym.spaces.Discrete(length + 1)
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.entered = 0
        return self.entered, {}

    def step(self, action):
        right = bool(action == self.code[self.entered])
        self.entered += right
        is_open = self.entered == len(self.code)
        return self.entered, float(is_open), is_open or not right, False, {"is_success": is_open}


gym.register("Lock-v0", Lock)

if __name__ == "__main__":
    for name in ("dqn", "approx-rnd"):
        visits = UniqueStateVisitCallback()
        make_agent(name, "Lock-v0", seed=0).learn(3_000, callback=visits)
        print(f"{name} found {visits.unique_states - 1} of 12 digits")
