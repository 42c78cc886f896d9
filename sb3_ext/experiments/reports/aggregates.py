"""Statistics of normalised scores across tasks (Agarwal et al. 2021).

Scores are shaped (seeds, tasks). Each interval is the middle 95% of a stratified bootstrap, which
resamples the seeds of every task apart.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

RESAMPLES = 2_000
STATISTICS = ("IQM", "Median", "Mean", "Optimality gap")


class Interval(NamedTuple):
    """Estimates, and the ends of their intervals. One seed leaves the ends NaN."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def aggregate(scores: np.ndarray) -> Interval:
    """Each of ``STATISTICS``: the mean of the middle half of all runs, the median and the mean of the
    tasks' means, and the mean shortfall from a score of 1."""

    def statistics(runs: np.ndarray) -> np.ndarray:
        pooled, means = _pooled(runs), runs.mean(-2)
        gap = 1 - np.minimum(pooled, 1).mean(-1)
        return np.stack([stats.trim_mean(pooled, 0.25, axis=-1), np.median(means, -1), means.mean(-1), gap])

    return _stratified(statistics, scores)


def profile(scores: np.ndarray, thresholds: np.ndarray) -> Interval:
    """The share of runs that score above each threshold."""
    return _stratified(lambda runs: np.less.outer(thresholds, _pooled(runs)).mean(-1), scores)


def improvement(scores: np.ndarray, others: np.ndarray) -> Interval:
    """The chance that a run beats one of the others on a task drawn at random. A tie counts a half."""

    def chance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        signs = np.sign(ours[..., :, None, :] - theirs[..., None, :, :])
        return (signs.mean((-3, -2, -1)) + 1) / 2

    return _stratified(chance, scores, others)


def _pooled(runs: np.ndarray) -> np.ndarray:
    return runs.reshape(*runs.shape[:-2], -1)


def _stratified(statistic: Callable[..., np.ndarray], *matrices: np.ndarray) -> Interval:
    value, n_tasks = np.asarray(statistic(*matrices)), matrices[0].shape[1]
    if min(map(len, matrices)) == 1:
        return Interval(value, *np.full((2, *value.shape), np.nan))

    def of_strata(*strata: np.ndarray, axis: int) -> np.ndarray:
        return statistic(*(np.stack(strata[i : i + n_tasks], -1) for i in range(0, len(strata), n_tasks)))

    strata = [task for matrix in matrices for task in matrix.T]
    options = {"n_resamples": RESAMPLES, "batch": 100, "method": "percentile", "random_state": 0}
    return Interval(value, *stats.bootstrap(strata, of_strata, **options).confidence_interval)
