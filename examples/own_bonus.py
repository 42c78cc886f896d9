"""Your own bonus: visit counts on a coarse grid, which get MountainCar up its hill."""

import gymnasium as gym
import torch as th

from sb3_ext import Bonus, BonusDQN, UniqueStateVisitCallback


class GridCount(Bonus):
    """b(s, a) = (1 + N(cell of s, a))^-1/2, for a bounded Box of two dimensions."""

    def __init__(self, observation_space, action_space, bins: int = 16) -> None:
        super().__init__(observation_space, action_space)
        self.bins = bins
        # Buffers are saved with the agent, and follow it to its device.
        self.register_buffer("low", th.tensor(observation_space.low))
        self.register_buffer("high", th.tensor(observation_space.high))
        self.register_buffer("counts", th.zeros(bins, bins, int(action_space.n)))

    def forward(self, observations):
        return (1 + self.counts[self.cells(observations)]).rsqrt()

    def update(self, observations, actions, next_observations) -> None:
        pairs = (*self.cells(observations), actions)
        self.counts.index_put_(pairs, self.counts.new_ones(len(actions)), accumulate=True)

    def cells(self, observations):
        shares = (observations - self.low) / (self.high - self.low)
        return (shares * self.bins).long().clamp(0, self.bins - 1).unbind(1)


if __name__ == "__main__":
    model = BonusDQN("MlpPolicy", gym.make("MountainCar-v0"), bonus=GridCount, seed=0)
    positions = UniqueStateVisitCallback(key=lambda observation: round(float(observation[0]), 2))
    model.learn(20_000, callback=positions)
    print(f"the car reached position {max(positions.counts)}; the flag is at 0.5")
