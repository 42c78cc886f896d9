"""Memory on large images, and speed and memory over a long run.

``images`` gives each agent's peak memory over 20 updates on 84 x 84 x 4 noise. ``long-run`` reports the
memory after each tenth, and times the last tenth of the run in turns with a twin that is in its second tenth.
"""

import argparse
import pickle
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import psutil
import torch as th

from sb3_ext import make_agent
from sb3_ext.agents.registry import AGENTS
from sb3_ext.classic.catalogue import CLASSIC_AGENTS

TURNS = 20


def on_images(agent: str) -> str:
    """The peak memory of 20 updates on 84 x 84 x 4 noise, which the buffer cannot compress."""
    space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    env = gym.wrappers.TransformObservation(gym.make("MountainCar-v0"), lambda _: space.sample(), space)
    settings = {"buffer_size": 2000, "batch_size": 32, "learning_starts": 32, "train_freq": 1}
    model = make_agent(agent, env, seed=0, device="cpu", **settings)
    model.learn(52)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{agent}: {model._n_updates} updates, peak {peak / 1e9:.1f} GB"


def over_a_long_run(agent: str, env_id: str, steps: int) -> str:
    """The last tenth's speed over the second's, and the process's memory after each tenth before it."""
    young, old = (make_agent(agent, env_id, seed=100, device="cpu").learn(steps // 10) for _ in range(2))
    sizes = [psutil.Process().memory_info().rss]
    for _ in range(8):
        old.learn(steps // 10, reset_num_timesteps=False)
        sizes.append(psutil.Process().memory_info().rss)
    stored = len(pickle.dumps(old.replay_buffer))
    # The twins take turns, so that a change in the machine's load falls on both.
    seconds = [0.0, 0.0]
    for _ in range(TURNS):
        for side, model in enumerate((young, old)):
            start = time.process_time()
            model.learn(steps // 10 // TURNS, reset_num_timesteps=False)
            seconds[side] += time.process_time() - start
    return (
        f"{agent} on {env_id}: speed {seconds[0] / seconds[1]:.2f}x, "
        f"memory {[round(size / 1e6) for size in sizes]} MB, saved buffer {stored / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["images", "long-run"])
    parser.add_argument(
        "--agents", nargs="+", help="by default, every DQN agent's images, or approx-rnd's run"
    )
    parser.add_argument("--steps", type=int, default=1_000_000, help="by default, five buffers full")
    options = parser.parse_args()
    every = [name for name in AGENTS if name not in CLASSIC_AGENTS and "ppo" not in name]
    agents = options.agents or (every if options.measure == "images" else ["approx-rnd"])
    # A new process for each row, so that none inherits another's memory.
    with ProcessPoolExecutor(1, initializer=th.set_num_threads, initargs=(1,), max_tasks_per_child=1) as pool:
        for name in agents:
            if options.measure == "images":
                print(pool.submit(on_images, name).result(), flush=True)
                continue
            for task in ("RandomisedChain-v0", "MountainCar-v0"):
                print(pool.submit(over_a_long_run, name, task, options.steps).result(), flush=True)
