"""Processor seconds of training until the greedy policy first reaches a target, beside SAC's.

SAC has RL Baselines3 Zoo's settings for each task. Evaluation, every 1,000 steps, is not timed.
"""

import argparse
import math
import time

import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import ApproxRNDDQN

ZOO_CAR = {
    "buffer_size": 50_000,
    "batch_size": 512,
    "ent_coef": 0.1,
    "train_freq": 32,
    "gradient_steps": 32,
    "gamma": 0.9999,
    "tau": 0.01,
    "learning_starts": 0,
    "use_sde": True,
    "policy_kwargs": {"log_std_init": -3.67, "net_arch": [64, 64], "use_expln": True},
}
# The target, the episodes that it is a mean of, the most steps, and SAC's settings.
TASKS = {
    "MountainCarContinuous-v0": (90, 5, 50_000, ZOO_CAR),
    "Pendulum-v1": (-200, 50, 20_000, {"learning_rate": 1e-3}),
}


def time_to_target(model, env_id: str) -> float:
    """Infinite if it is never reached."""
    (target, episodes, most_steps, _), seconds = TASKS[env_id], 0.0
    while model.num_timesteps < most_steps:
        start = time.process_time()
        model.learn(1000, reset_num_timesteps=False)
        seconds += time.process_time() - start
        if evaluate_policy(model, make_vec_env(env_id, episodes, seed=0), episodes)[0] >= target:
            return seconds
    return math.inf


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102, 103, 104])
    th.set_num_threads(1)
    for seed in parser.parse_args().seeds:
        for env_id, (*_, settings) in TASKS.items():
            for model in (
                ApproxRNDDQN("MlpPolicy", env_id, seed=seed),
                SAC("MlpPolicy", env_id, seed=seed, device="cpu", **settings),
            ):
                seconds = time_to_target(model, env_id)
                print(f"{env_id} {type(model).__name__} {seed}: {seconds:.1f} s, {model.num_timesteps} steps")
