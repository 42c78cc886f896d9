"""Explore the chain with approximate RND, and draw where the agent has been."""

import gymnasium as gym
from PIL import Image

from sb3_ext import ApproxRNDDQN, UniqueStateVisitCallback  # also registers the environments

env = gym.make("RandomisedChain-v0")
visits = UniqueStateVisitCallback()
model = ApproxRNDDQN("MlpPolicy", env, seed=0).learn(20_000, callback=visits)

Image.fromarray(visits.heatmap()).save("visits.png")
print(f"{visits.unique_states} of 100 states seen; the picture is visits.png")
