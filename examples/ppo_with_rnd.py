"""PPO with random network distillation as an extra reward."""

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import IntrinsicRewardWrapper, UniqueStateVisitCallback

env = IntrinsicRewardWrapper(make_vec_env("RandomisedChain-v0", n_envs=8), bonus="rnd")
visits = UniqueStateVisitCallback()
model = PPO("MlpPolicy", env, n_steps=250, batch_size=250, seed=0, device="cpu")
model.learn(100_000, callback=visits)
print(f"{visits.unique_states} of 100 states seen")
