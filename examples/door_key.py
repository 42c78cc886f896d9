"""Minigrid's DoorKey without its mission text, for other-tasks.toml."""

import gymnasium as gym
from minigrid.wrappers import ImgObsWrapper


def make(**kwargs) -> gym.Env:
    # Flat, so that Stable-Baselines3 does not take these small codes for pixels and divide them by 255.
    return gym.wrappers.FlattenObservation(ImgObsWrapper(gym.make("MiniGrid-DoorKey-6x6-v0", **kwargs)))


gym.register("DoorKey6x6-v0", make, max_episode_steps=360)
