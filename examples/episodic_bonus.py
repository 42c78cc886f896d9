"""Your own episodic bonus: pay for ending up far from everywhere that this episode has been.

`hardexplore run examples/episodic-bonus.toml` compares it with ours, under DQN and under PPO.
"""

from collections import deque

import torch as th
from gymnasium import spaces

from sb3_ext import Bonus, BonusDQN, Transitions


class FarFromTrail(Bonus):
    """b = d / (d + 1), where d is the distance from s' to the nearest earlier state of its episode."""

    def __init__(self, observation_space, action_space, size: int = 32, length: int = 500) -> None:
        super().__init__(observation_space, action_space)
        self.length = length
        # A random projection keeps distances roughly as they are. As a buffer, it is saved with the agent.
        self.register_buffer("projection", th.randn(spaces.flatdim(observation_space), size) / size**0.5)

    def place(self, observations):
        return observations.flatten(1) @ self.projection

    def begin_episode(self, observation):
        """Each env gets a memory of its own, which lasts until its episode ends."""
        return deque(self.place(observation), maxlen=self.length)

    def step_reward(self, steps: Transitions):
        distances = []
        for trail, place in zip(steps.memories, self.place(steps.next_observations), strict=True):
            distances.append((th.stack(list(trail)) - place).norm(dim=1).min())
            trail.append(place)
        distance = th.stack(distances)
        return distance / (distance + 1)


if __name__ == "__main__":
    model = BonusDQN("MlpPolicy", "RandomisedChain-v0", bonus=FarFromTrail, seed=0, verbose=1)
    model.learn(5_000)
