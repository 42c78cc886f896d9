"""The theorems and lemmas of Chen's thesis and of the RLSVI slides, checked on the shipped code."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy.optimize import minimize
from scipy.stats import norm

from sb3_ext.bonuses.approx_rnd import ApproxRND
from sb3_ext.classic import (
    LSVI,
    RLSVI,
    UCB,
    GradientUCB,
    LinearThompson,
    LinUCB,
    PreProjection,
    RegretCallback,
    Thompson,
)
from sb3_ext.classic.regression import RidgeRegression, fit_on_top_of_prior, fit_towards_prior


def regrets(agent, steps):
    """The cumulative pseudo-regret after each step."""
    gaps = []
    agent.learn(steps, callback=lambda scope, _: gaps.append(scope["infos"][0]["regret"]) or True)
    return np.cumsum(gaps)


def fitted(x, y, ridge):
    regression = RidgeRegression(x.shape[1], ridge)
    for row, target in zip(x, y, strict=True):
        regression.add(row, target)
    return regression


@pytest.mark.parametrize(("ridge", "noise"), [(1e-6, 0.5), (4.0, 2.0)])
def test_theorem_3_2_1_rnd_error_is_the_squared_width(ridge, noise):
    # First the theorem itself, without a ridge; then its form for a noise variance equal to the ridge.
    th.manual_seed(0)
    x, probes = th.randn(8, 3), th.randn(5, 3)
    settings = {"predictor": "ridge", "unit_length": False, "ridge": ridge, "target_noise": noise}
    bonus = ApproxRND(th.nn.Linear(3, 1, bias=False), x[:1], k=20_000, **settings)
    bonus.update(x, th.zeros(8, dtype=th.long), x)
    expected = noise**2 * (probes @ th.inverse(x.T @ x + ridge * th.eye(3)) * probes).sum(1)
    assert bonus(probes)[:, 0].square().numpy() == pytest.approx(expected.numpy(), rel=0.04)


def test_lemma_3_2_2_the_bonus_is_the_width_of_the_confidence_set():
    rng, beta = np.random.default_rng(0), 2.5
    x, y, z = rng.normal(size=(8, 3)), rng.normal(size=8), rng.normal(size=3)
    regression = fitted(x, y, 1e-9)
    inside = {"type": "ineq", "fun": lambda theta: beta - np.sum((x @ (theta - regression.theta)) ** 2)}
    lowest, highest = (
        z @ minimize(lambda theta, sign=sign: sign * z @ theta, regression.theta, constraints=inside).x
        for sign in (1, -1)
    )
    assert regression.width(z, beta) == pytest.approx(highest - lowest, rel=1e-4)


@pytest.mark.parametrize("beta", [0, 0.01, 1, 100])
def test_theorem_4_1_1_pre_projection_has_regret_t_c_whatever_the_bonus(beta):
    env = gym.make("LinearBandit-v0", counterexample=0.25, noise=0)
    assert regrets(PreProjection(env, beta=beta), 400)[-1] == 400 * 0.25


def test_theorem_4_1_1_linucb_is_sublinear_and_needs_its_bonus():
    env = gym.make("LinearBandit-v0", counterexample=0.25, noise=0)
    optimistic, greedy = regrets(LinUCB(env), 5000), regrets(LinUCB(env, beta=0), 500)
    # The worse arm is dropped once its width 2 / sqrt(n + 1) is below about c: 64 pulls.
    assert optimistic[-1] <= 64 * 0.25 and optimistic[-1] < 2 * optimistic[499]
    assert greedy[-1] == 500 * 0.25


def test_theorem_4_1_1_fails_with_noise_when_the_first_arm_looks_bad():
    env = gym.make("LinearBandit-v0", counterexample=0.25)
    totals = [regrets(PreProjection(env, beta=0.01, seed=seed), 100)[-1] for seed in range(10)]
    assert min(totals) < 5 and max(totals) == 100 * 0.25


def test_pre_projection_regresses_on_reward_plus_bonus():
    agent = PreProjection(gym.make("LinearBandit-v0", counterexample=0.25, noise=0), beta=4).learn(2)
    assert agent.statistics.theta == pytest.approx([(0.25 + 4 + 0.25 + 4 / 2**0.5) / 3, 0])


def test_algorithm_3_is_linucb_for_a_linear_model():
    def curve(agent, **settings):
        # Contexts of equal length would tie at the first step, and leave the choice to rounding.
        uneven = np.linspace(0.5, 1, 50)
        env = gym.wrappers.TransformObservation(gym.make("LinearBandit-v0"), lambda x: x * uneven, None)
        return regrets(agent(env, seed=0, ridge=2.0, **settings), 150)

    linear = {"net_arch": [], "features": "live", "unit_length": False}
    # Algorithm 3's beta is Algorithm 1's 2 sqrt(beta).
    assert np.array_equal(curve(GradientUCB, beta=3.0, **linear), curve(LinUCB, beta=2.25))
    assert not np.array_equal(curve(LinUCB, beta=2.0), curve(LinUCB, beta=2.25))


@pytest.mark.parametrize(("k", "tolerance"), [(None, 1e-3), (4000, 0.05)])
def test_algorithm_3s_width_on_a_network(k, tolerance):
    env = gym.make("NonlinearBandit-v0")
    agent = GradientUCB(env, features="live", unit_length=False, ridge=0.5, k=k, seed=0)

    def gradient(x):
        parts = th.autograd.grad(agent.network(x).sum(), list(agent.network.parameters()))
        return th.cat([part.flatten() for part in parts])

    observations = [env.reset(seed=seed)[0] for seed in range(21)]
    covariance = 0.5 * th.eye(97)
    for observation in observations[1:]:
        phi = gradient(agent._inputs(observation)[2])
        covariance += th.outer(phi, phi)
        agent._update(observation, 2, 1.0, None)
    probes = agent._inputs(observations[0])
    expected = [float(phi @ th.linalg.solve(covariance, phi)) ** 0.5 for phi in map(gradient, probes)]
    assert agent._width(probes)[:, 0].tolist() == pytest.approx(expected, rel=tolerance)


def test_gradient_ucb_learns_what_linucb_cannot():
    linear = regrets(LinUCB("NonlinearBandit-v0", seed=0), 300)[-1]
    assert regrets(GradientUCB("NonlinearBandit-v0", k=64, seed=0), 300)[-1] < 30 < linear / 2


@pytest.mark.parametrize("sampler", [fit_towards_prior, fit_on_top_of_prior, None])
def test_lemma_1_samples_have_the_posteriors_mean_and_covariance(sampler):
    rng, v, prior_variance = np.random.default_rng(0), 4.0, 2.0
    x, y = np.array([[1.0, 1.0], [2.0, 1.0], [1.0, 0.5]]), np.array([3.0, -1.0, 4.0])
    if sampler is None:  # linear Thompson sampling, which draws from the posterior directly
        prior_mean, regression = np.zeros(2), fitted(x, y, v / prior_variance)
        draws = np.array([regression.sample(v, rng) for _ in range(10_000)])
    else:
        prior_mean = np.array([2.0, -3.0])
        draws = np.array([sampler(x, y, v, prior_mean, prior_variance, rng) for _ in range(10_000)])
    covariance = np.linalg.inv(x.T @ x / v + np.eye(2) / prior_variance)
    assert draws.mean(0) == pytest.approx(covariance @ (x.T @ y / v + prior_mean / prior_variance), abs=0.04)
    assert np.cov(draws.T) == pytest.approx(covariance, rel=0.06)


@pytest.mark.parametrize("alpha", [[1, 1, 1], [0.2, 0.1, 2.7], [1.5, 0.01, 1.5], [10, 5, 15]])
def test_lemma_4_a_gaussian_is_stochastically_optimistic_over_a_dirichlet(alpha):
    values = np.array([0.0, 1.0, 3.0])
    draws = np.random.default_rng(0).dirichlet(alpha, 50_000) @ values
    # Every convex increasing function is a mixture of hinges, so the hinges decide.
    knots = np.linspace(0, 3, 31)
    dirichlet = np.maximum(draws - knots[:, None], 0).mean(axis=1)

    def optimistic(mean, variance):
        z = (mean - knots) / variance**0.5
        return np.all(variance**0.5 * (z * norm.cdf(z) + norm.pdf(z)) >= dirichlet - 0.005)

    mean, variance = np.average(values, weights=alpha), 3 * np.ptp(values) ** 2 / sum(alpha)
    assert optimistic(mean, variance)
    assert not optimistic(mean, variance / 200)
    assert not optimistic(mean - 2 * variance**0.5, variance)


def test_rlsvis_bayes_regret_is_sublinear_and_a_random_policys_is_not():
    def slope(agent, seeds, **settings):
        curves = []
        for seed in seeds:
            env, regret = (
                gym.make("DirichletMDP-v0", states=2, horizon=3, mapping_seed=seed),
                RegretCallback(),
            )
            agent(env, seed=seed, gamma=1, **settings).learn(3 * 500, callback=regret)
            curves.append(np.cumsum(regret.regrets))
        curve = np.mean(curves, axis=0)
        return np.log10(curve[499] / curve[49])

    assert slope(RLSVI, range(5), noise_variance=0.1, prior_mean=1.5) < 0.7
    assert slope(LSVI, range(1), epsilon=1) == pytest.approx(1)


def test_ucb_and_thompson_use_the_stated_widths():
    def trained(agent):
        agent.statistics.pulls[:], agent.statistics.means[:] = [4, 15], [0.0, 1.0]
        return agent

    env, rng = gym.make("GaussianBandit-v0", arms=2), np.random.default_rng(0)
    unit = np.sqrt(np.log(20) / np.array([4, 15]))
    assert trained(UCB(env))._scores(rng) == pytest.approx([0, 1] + 2**0.5 * unit)
    chance = norm.cdf(1 / np.hypot(*(3**0.5 * unit)))
    assert trained(Thompson(env, seed=0)).predict(np.zeros((10_000, 4)))[0].mean() == pytest.approx(
        chance, abs=0.012
    )


@pytest.mark.parametrize(
    ("agent", "greedy"),
    [
        (UCB, {"beta": 0}),
        (Thompson, {"beta": 0}),
        (LinUCB, {"beta": 0}),
        (LinearThompson, {"noise_variance": 1e-9, "prior_variance": 1e-9}),
    ],
)
def test_exploring_finds_the_best_arm_where_greed_gets_stuck(agent, greedy):
    def worst(**settings):
        env = gym.make("GaussianBandit-v0", means=[1.0, 2.0])
        return max(regrets(agent(env, seed=seed, **settings), 200)[-1] for seed in range(12))

    assert worst() < 70 < 150 < worst(**greedy)


def test_100_000_updates_agree_with_a_direct_solve():
    rng = np.random.default_rng(0)
    # Correlated and badly scaled columns, where rounding would build up.
    x = rng.normal(size=(100_000, 5)) @ (1 + np.diag([10, 1, 0.1, 0.01, 0.001]))
    y = x @ rng.normal(size=5) + rng.normal(size=100_000)
    regression, gram = fitted(x, y, 1.0), x.T @ x + np.eye(5)
    assert regression.theta == pytest.approx(np.linalg.solve(gram, x.T @ y), rel=1e-7)
    assert regression.root @ regression.root.T @ gram == pytest.approx(np.eye(5), abs=1e-7)
