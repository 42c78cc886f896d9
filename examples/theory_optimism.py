"""Draw the steps from UCB to approximate RND, for docs/theory.md.

Usage: python examples/theory_optimism.py [FOLDER] [--quick]   (docs/images by default)
"""

import argparse
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch as th

from sb3_ext.bonuses.approx_rnd import ApproxRND
from sb3_ext.classic import UCB, GradientUCB, LinUCB, PreProjection
from sb3_ext.classic.multi_armed import confidence_width
from sb3_ext.classic.regression import RidgeRegression

GRID = np.linspace(-1, 1, 200)
SEEN = np.concatenate([np.linspace(-0.8, -0.4, 12), np.linspace(0.3, 0.5, 6)])


def bumps(points):
    """Eight Gaussian features of each point."""
    return np.exp(-10 * (points[:, None] - np.linspace(-1, 1, 8)) ** 2)


def ucb(axes, steps):
    env = gym.make("GaussianBandit-v0", means=[0.0, 0.5, 0.8, 1.0])
    for ax, pulls in zip(axes, (steps // 50, steps), strict=True):
        arms = UCB(env, seed=100).learn(pulls).statistics
        widths = confidence_width(arms.pulls, beta=2)
        ax.errorbar(range(4), arms.means, widths, fmt="o", capsize=5, label="Mean and width")
        ax.plot(env.unwrapped.means, "kx", label="True mean")
        ax.set(title=f"After {pulls:,} pulls", xlabel="Pulls of each arm", ylim=(-4, 2.5))
        ax.set_xticks(range(4), arms.pulls)
    axes[0].set_ylabel("Reward")
    axes[1].legend(loc="lower right")


def rnd(axes, steps):
    ridge, rewards = 0.1, np.sin(3 * SEEN) + np.random.default_rng(100).normal(0, 0.1, len(SEEN))
    regression = RidgeRegression(8, ridge)
    for x, reward in zip(bumps(SEEN), rewards, strict=True):
        regression.add(x, reward)
    # With this beta, LinUCB's width is sqrt(ridge x' (X'X + ridge I)^-1 x).
    estimate, width = bumps(GRID) @ regression.theta, regression.width(bumps(GRID), beta=ridge / 4)
    axes[0].plot(GRID, estimate, label="Estimate")
    axes[0].fill_between(GRID, estimate - width, estimate + width, alpha=0.25, label="Width")
    axes[0].plot(SEEN, rewards, "k.", label="Pulls")
    axes[0].set(title="LinUCB on eight features", xlabel="Arm", ylabel="Reward", xticks=[-1, 0, 1])

    seen, grid = (th.tensor(bumps(points), dtype=th.float32) for points in (SEEN, GRID))
    settings = {"predictor": "ridge", "unit_length": False, "ridge": ridge, "target_noise": ridge**0.5}
    th.manual_seed(100)
    for k in (1, 16, 1024):
        bonus = ApproxRND(th.nn.Linear(8, 1, bias=False), seen[:1], k=k, **settings)
        bonus.update(seen, th.zeros(len(seen), dtype=th.long), seen)
        axes[1].plot(GRID, bonus(grid), label=f"RND, k = {k:,}")
    axes[1].plot(GRID, width, "k--", label="LinUCB's width")
    axes[1].set(title="The error on k noisy random targets", xlabel="Arm", ylabel="Bonus", ylim=(0, 1.6))
    axes[1].set_xticks([-1, 0, 1])
    axes[0].legend()
    axes[1].legend(ncols=2, loc="upper left")


def regret_curve(agent, steps):
    gaps = []
    agent.learn(steps, callback=lambda scope, _: gaps.append(scope["infos"][0]["regret"]) or True)
    return np.cumsum(gaps)


def pre_projection(axes, steps):
    for ax, noise in zip(axes, (0, 1), strict=True):
        env = gym.make("LinearBandit-v0", counterexample=0.25, noise=noise)
        for agent, name, colour in ((LinUCB, "linucb", "C0"), (PreProjection, "pre-projection", "C1")):
            for seed in range(100, 110 if noise else 101):
                curve = regret_curve(agent(env, seed=seed), steps)
                ax.plot(curve, colour, linewidth=1, label=name if seed == 100 else None)
        ax.set(title="Unit noise, ten seeds" if noise else "No noise", xlabel="Step")
    axes[0].set_ylabel("Cumulative regret")
    axes[0].legend()


def gradients(axes, steps):
    env = gym.make("NonlinearBandit-v0", dimension=2)
    angles = np.linspace(-np.pi, np.pi, 200)
    contexts = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    inputs = th.tensor(contexts * 2**0.5, dtype=th.float32)  # the agent scales its inputs by sqrt(d)
    agent = GradientUCB(env, seed=100)
    for ax, pulls in zip(axes, (3, steps // 40), strict=True):
        agent.learn(pulls - agent.num_timesteps, reset_num_timesteps=False)
        with th.no_grad():
            estimate, bonus = agent.network(inputs)[:, 0], agent.bonus(inputs)[:, 0]
        x, y = agent.statistics.inputs[:pulls].T
        ax.plot(angles, env.unwrapped.mean_rewards(contexts), "k--", label="True mean")
        ax.plot(angles, estimate, label="Network")
        upper = estimate + bonus * agent.beta / agent.ridge**0.5
        ax.fill_between(angles, estimate, upper, alpha=0.25, label="Bonus")
        ax.plot(np.arctan2(y, x), agent.statistics.rewards[:pulls], "k.", markersize=3, label="Pulls")
        ax.set(title=f"After {pulls} pulls", xlabel="Angle of the context")
    axes[0].set_ylabel("Reward")
    axes[1].legend(loc="center left", bbox_to_anchor=(1, 0.5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("docs/images"))
    parser.add_argument("--quick", action="store_true", help="a tenth of the steps")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    th.set_num_threads(1)
    for draw in (ucb, rnd, pre_projection, gradients):
        figure, axes = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
        draw(axes, 200 if options.quick else 2000)
        figure.savefig(options.folder / f"theory-{draw.__name__.replace('_', '-')}.png", dpi=80)
