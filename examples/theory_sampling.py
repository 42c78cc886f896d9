"""Draw the steps from Thompson sampling to ensembles with priors, and print the slopes of Bayes regret.

Usage: python examples/theory_sampling.py [FOLDER] [--quick]   (docs/images by default)
"""

import argparse
from pathlib import Path

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
import torch as th
from scipy.stats import norm

from sb3_ext.classic import LSVI, RLSVI, RegretCallback, Thompson, policy_value
from sb3_ext.classic.multi_armed import confidence_width
from sb3_ext.classic.regression import fit_on_top_of_prior, fit_towards_prior

GRID = np.linspace(-1, 1, 200)
SEEN = np.concatenate([np.linspace(-0.8, -0.4, 12), np.linspace(0.3, 0.5, 6)])
# Chosen on MDPs 0 to 5. Rewards here are noisy, so the default noise_variance is too small.
TUNED = {"noise_variance": 0.1, "prior_mean": 2.0, "gamma": 1.0}


def thompson(axes, scale):
    env, rewards = gym.make("GaussianBandit-v0", means=[0.0, 0.5, 1.0]), np.linspace(-2, 2.5, 400)
    for ax, pulls in zip(axes, (30, int(2000 * scale)), strict=True):
        arms = Thompson(env, seed=100).learn(pulls).statistics
        for arm, width in enumerate(confidence_width(arms.pulls, beta=3)):
            label = f"Mean {env.unwrapped.means[arm]}: {arms.pulls[arm]:,} pulls"
            ax.plot(rewards, norm.pdf(rewards, arms.means[arm], width), label=label)
        ax.set(title=f"After {pulls:,} pulls", xlabel="Sampled mean")
        ax.legend(loc="upper left")
    axes[0].set_ylabel("Density")


def posterior(axes, scale):
    x, grid = (np.exp(-10 * (points[:, None] - np.linspace(-1, 1, 8)) ** 2) for points in (SEEN, GRID))
    rng, v = np.random.default_rng(100), 0.01
    y = rng.normal(np.sin(3 * SEEN), v**0.5)
    covariance = np.linalg.inv(x.T @ x / v + np.eye(8))
    mean, spread = grid @ covariance @ x.T @ y / v, 2 * np.sqrt((grid @ covariance * grid).sum(axis=1))
    forms = {
        "(2): pulled towards a prior sample": fit_towards_prior,
        "(3): added to one": fit_on_top_of_prior,
    }
    for ax, (title, sample) in zip(axes, forms.items(), strict=True):
        ax.fill_between(GRID, mean - spread, mean + spread, color="0.85", label="Posterior, 2 deviations")
        for _ in range(12):
            ax.plot(GRID, grid @ sample(x, y, v, np.zeros(8), 1.0, rng), "C0", linewidth=0.7)
        ax.plot(SEEN, y, "k.", label="Data")
        ax.set(title=f"Form {title}", xlabel="x")
    axes[0].legend()


def deep_sea(axes, scale):
    size, episodes = 20, int(200 * scale)
    for ax, agent in zip(axes, (LSVI, RLSVI), strict=True):
        visits = np.zeros((size, size))

        def count(scope, _, visits=visits):
            visits += scope["new_obs"][0]
            return True

        agent(gym.make("DeepSea-v0", size=size), seed=100).learn(size * episodes, callback=count)
        image = ax.imshow(np.ma.masked_equal(visits, 0), norm="log", vmin=1, vmax=episodes)
        ax.set(
            title=f"{agent.__name__}, {episodes} episodes",
            xlabel="Column",
            ylabel="Row",
            xticks=[],
            yticks=[],
        )
    plt.colorbar(image, ax=axes, label="Visits")


def regret(axes, scale):
    alpha, values, knots = np.ones(3), np.array([0.0, 0.3, 1.0]), np.linspace(-0.5, 1.5, 100)
    draws, deviation = np.random.default_rng(100).dirichlet(alpha, 20_000) @ values, (3 / alpha.sum()) ** 0.5
    z = (values.mean() - knots) / deviation
    axes[0].plot(knots, deviation * (z * norm.cdf(z) + norm.pdf(z)), label="Gaussian X")
    axes[0].plot(knots, np.maximum(draws - knots[:, None], 0).mean(axis=1), label="Dirichlet Y")
    axes[0].set(title="Lemma 4: X lies above Y on every hinge", xlabel="t", ylabel="E max(value - t, 0)")
    axes[0].legend()

    episodes, seeds = int(4000 * scale**2), range(100, 100 + int(10 * scale))
    envs = {seed: gym.make("DirichletMDP-v0", mapping_seed=seed) for seed in seeds}
    mdps = [env.unwrapped for env in envs.values()]
    uniform = np.mean([mdp.optimal_return - policy_value(mdp.model(), np.full((16, 2), 0.5)) for mdp in mdps])
    curves = {"Random": np.full(episodes, uniform)}
    for name, agent, settings in [
        ("RLSVI, theory's settings", RLSVI, RLSVI.theory_settings(horizon=4)),
        ("LSVI", LSVI, TUNED),
        ("RLSVI", RLSVI, TUNED),
    ]:
        callbacks = {seed: RegretCallback() for seed in seeds}
        for seed, env in envs.items():
            agent(env, seed=seed, **settings).learn(4 * episodes, callback=callbacks[seed])
        curves[name] = np.mean([callback.regrets for callback in callbacks.values()], axis=0)
    for name, curve in curves.items():
        total = np.cumsum(curve)
        slope = np.log10(total[-1] / total[episodes // 10 - 1])
        print(f"{name}: regret {total[-1]:.0f} after {episodes} episodes, slope {slope:.2f}")
        axes[1].loglog(np.arange(1, episodes + 1), total, label=name)
    axes[1].set(title="Bayes regret on the Dirichlet prior", xlabel="Episode", ylabel="Cumulative regret")
    axes[1].legend()


def ensemble(axes, scale):
    def network():
        return th.nn.Sequential(th.nn.Linear(1, 32), th.nn.ReLU(), th.nn.Linear(32, 1))

    # Before its first reward an agent has seen only zeros, so resampling its data changes nothing.
    seen, grid = th.linspace(-0.5, 0.5, 20)[:, None], th.linspace(-3, 3, 200)[:, None]
    for ax, prior_scale in zip(axes, (0, 5), strict=True):
        th.manual_seed(100)
        for _ in range(int(10 * scale)):
            trained, prior = network(), network().requires_grad_(False)
            optimiser = th.optim.Adam(trained.parameters(), 0.02)
            for _ in range(int(300 * scale)):
                optimiser.zero_grad()
                (trained(seen) + prior_scale * prior(seen)).square().mean().backward()
                optimiser.step()
            ax.plot(grid, trained(grid).detach() + prior_scale * prior(grid), "C0", linewidth=0.8)
        ax.plot(seen, 0 * seen, "k.")
        ax.set(title=f"prior_scale = {prior_scale}", xlabel="x", ylim=(-2.5, 2.5))
    axes[0].set_ylabel("Each member's value")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("docs/images"))
    parser.add_argument("--quick", action="store_true", help="far fewer steps and seeds")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    th.set_num_threads(1)
    for draw in (thompson, posterior, deep_sea, regret, ensemble):
        figure, axes = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
        draw(axes, 0.1 if options.quick else 1)
        figure.savefig(options.folder / f"theory-{draw.__name__.replace('_', '-')}.png", dpi=80)
