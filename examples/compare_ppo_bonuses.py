"""How many of the chain's 100 states PPO sees, with and without a bonus."""

import argparse

import numpy as np
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import IntrinsicRewardWrapper, UniqueStateVisitCallback


def run(bonus: str, seed: int, steps: int, **wrapper_kwargs) -> tuple[int, float]:
    """The states seen within ``steps``, and the final policy's greedy return."""
    task = {"env_id": "RandomisedChain-v0", "env_kwargs": {"mapping_seed": seed}}
    env = make_vec_env(n_envs=8, **task)
    if bonus != "none":
        env = IntrinsicRewardWrapper(env, bonus, **wrapper_kwargs)
    visits = UniqueStateVisitCallback()
    model = PPO("MlpPolicy", env, n_steps=250, batch_size=250, seed=seed, device="cpu")
    model.learn(steps, callback=visits)
    return visits.unique_states, float(evaluate_policy(model, make_vec_env(**task), 1)[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102, 103, 104])
    options = parser.parse_args()
    th.set_num_threads(1)
    for bonus in ("none", "rnd", "count"):
        states, returns = zip(*(run(bonus, seed, options.steps) for seed in options.seeds), strict=True)
        print(
            f"{bonus}: median {np.median(states):g} of states {list(states)}, "
            f"greedy returns {np.round(returns, 3).tolist()}",
            flush=True,
        )
