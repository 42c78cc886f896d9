"""Time a step of each classic agent early and late in a long run, and check LinUCB's rounding.

Usage: python examples/theory_costs.py [--quick]
"""

import argparse
import time

import gymnasium as gym
import numpy as np
import torch as th

from sb3_ext import make_agent

ENVIRONMENTS = {
    "ucb": "GaussianBandit-v0",
    "thompson": "GaussianBandit-v0",
    "linucb": "LinearBandit-v0",
    "linear-thompson": "LinearBandit-v0",
    "pre-projection": "LinearBandit-v0",
    "gradient-ucb": "NonlinearBandit-v0",
    "lsvi": "DirichletMDP-v0",
    "rlsvi": "DirichletMDP-v0",
}


def step_costs(name, steps):
    """CPU microseconds for a step, environment included, in each of ten runs of ``steps`` end to end."""
    agent, costs = make_agent(name, ENVIRONMENTS[name], seed=100), []
    for _ in range(10):
        start = time.process_time()
        agent.learn(steps, reset_num_timesteps=False)
        costs.append((time.process_time() - start) / steps * 1e6)
    return costs


def linucb_error(steps):
    """The relative distance between LinUCB's theta and a direct solve on its whole history."""
    rows = []

    class Recorded(gym.Wrapper):
        def step(self, action):
            contexts, reward, *rest = self.env.step(action)
            rows.append([*contexts.reshape(10, 5)[action], np.float32(reward)])  # SB3 rounds rewards so
            return contexts, reward, *rest

    theta = (
        make_agent("linucb", Recorded(gym.make("LinearBandit-v0")), seed=100).learn(steps).statistics.theta
    )
    x, y = np.hsplit(np.array(rows, np.float64), [5])
    direct = np.linalg.solve(x.T @ x + np.eye(5), x.T @ y[:, 0])
    return np.linalg.norm(theta - direct) / np.linalg.norm(direct)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a two-hundredth of the steps")
    steps = 10 if parser.parse_args().quick else 2000
    th.set_num_threads(1)
    print(f"CPU microseconds a step, in the first and the last {steps:,} of {10 * steps:,} steps")
    for name in ENVIRONMENTS:
        first, *_, last = step_costs(name, steps)
        print(f"{name:16} {first:6.0f} {last:6.0f}")
    print(f"LinUCB's relative error after {50 * steps:,} updates: {linucb_error(50 * steps):.1e}")
