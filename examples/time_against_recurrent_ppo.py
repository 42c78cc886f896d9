"""Memory beside sb3-contrib's RecurrentPPO, which trains for the processor time that our run took.

It needs the extra minigrid, and: pip install popgym sb3-contrib
RecurrentPPO has a small LSTM, and RL Baselines3 Zoo's settings for CartPole without velocities and for
MiniGrid, at constant rates. It is scored both by sampling and by its likeliest action, over 100 episodes.
"""

import argparse
import time

import torch as th
from gymnasium.wrappers import FlattenObservation
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import gym_hardexplore
from sb3_ext import make_agent

ZOO_POLE = {
    "n_steps": 32,
    "batch_size": 256,
    "gae_lambda": 0.8,
    "gamma": 0.98,
    "n_epochs": 20,
    "learning_rate": 1e-3,
}
ZOO_MINIGRID = {"n_steps": 128, "batch_size": 64, "n_epochs": 10, "learning_rate": 2.5e-4}
NETWORK = {"ortho_init": False, "activation_fn": th.nn.ReLU, "lstm_hidden_size": 64, "net_arch": [64]}
# Our agent does not solve these outright, so there is room to compare.
TASKS = {
    "popgym:popgym-NoisyPositionOnlyCartPoleMedium-v0": ZOO_POLE,
    "popgym:popgym-CountRecallEasy-v0": ZOO_POLE,
    "MiniGrid-MemoryS13Random-v0": ZOO_MINIGRID,
    "MiniGrid-FourRooms-v0": ZOO_MINIGRID,
}
N_ENVS, N_EPISODES = 8, 100


def race(env_id: str, steps: int, seed: int) -> str:
    def envs(count: int, first_seed: int, wrapper=None):
        return make_vec_env(lambda: gym_hardexplore.make(env_id), count, first_seed, wrapper_class=wrapper)

    ours = make_agent("approx-rnd", envs(1, seed), memory=True, seed=seed)
    start = time.process_time()
    ours.learn(steps)
    seconds = time.process_time() - start
    own = evaluate_policy(ours, envs(N_ENVS, seed + 1000), N_EPISODES)[0]

    # Neither VecNormalize nor RecurrentPPO takes a MultiDiscrete observation.
    training = VecNormalize(envs(N_ENVS, seed, FlattenObservation))
    peer = RecurrentPPO(
        "MlpLstmPolicy", training, policy_kwargs=NETWORK, seed=seed, device="cpu", **TASKS[env_id]
    )
    deadline = time.process_time() + seconds
    peer.learn(10**9, lambda *_: time.process_time() < deadline)
    fresh = VecNormalize(envs(N_ENVS, seed + 1000, FlattenObservation), training=False, norm_reward=False)
    fresh.obs_rms = training.obs_rms
    sampled, likeliest = (evaluate_policy(peer, fresh, N_EPISODES, each)[0] for each in (False, True))
    return f"{env_id},{seed},{seconds:.0f},{own:.3f},{peer.num_timesteps},{sampled:.3f},{likeliest:.3f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100, 101, 102])
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    th.set_num_threads(1)
    print("environment,seed,seconds,ours,peer_steps,peer_sampled,peer_likeliest")
    for task in TASKS:
        for each_seed in arguments.seeds:
            print(race(task, arguments.steps, each_seed), flush=True)
