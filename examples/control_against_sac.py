"""Three tasks of DeepMind Control, beside SAC, which trains for the processor time that our run took.

It needs: pip install shimmy dm-control
Each action is repeated, and steps count the simulator's. Both agents have their defaults, and are scored by
their greedy actions over 20 episodes. It prints a CSV file.
"""

import argparse
import time

import gymnasium as gym
import torch as th
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_ext import ApproxRNDDQN

STEPS = {"cartpole-swingup_sparse": 100_000, "ball_in_cup-catch": 100_000, "reacher-hard": 200_000}
N_EPISODES = 20


def make(task: str, repeat: int) -> gym.Env:
    env = gym.wrappers.FlattenObservation(gym.make(f"shimmy:dm_control/{task}-v0"))
    return gym.wrappers.RepeatAction(env, repeat)


def race(task: str, seed: int, repeat: int) -> None:
    def report(name: str, model, seconds: float) -> None:
        fresh = make_vec_env(lambda: make(task, repeat), seed=seed + 1000)
        score = evaluate_policy(model, fresh, N_EPISODES)[0]
        print(f"{task},{name},{seed},{model.num_timesteps * repeat},{seconds:.0f},{score:.1f}", flush=True)

    ours = ApproxRNDDQN("MlpPolicy", make(task, repeat), seed=seed)
    start = time.process_time()
    ours.learn(STEPS[task] // repeat)
    seconds = time.process_time() - start
    report("approx-rnd", ours, seconds)

    peer = SAC("MlpPolicy", make(task, repeat), seed=seed, device="cpu")
    deadline = time.process_time() + seconds
    report("SAC", peer.learn(10**9, lambda *_: time.process_time() < deadline), seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--repeat", type=int, default=4)
    arguments = parser.parse_args()
    th.set_num_threads(1)
    print("environment,agent,seed,steps,seconds,greedy_return")
    for each_seed in arguments.seeds:
        for each_task in STEPS:
            race(each_task, each_seed, arguments.repeat)
