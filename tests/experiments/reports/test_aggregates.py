"""The statistics across tasks, by hand and against SciPy's."""

import itertools

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from scipy import stats

from sb3_ext.experiments.reports.aggregates import aggregate, improvement, profile
from sb3_ext.experiments.reports.figures import line_style

# Two seeds on four tasks. In order: 0, 0.1, 0.2, 0.4, 0.5, 0.9, 1, 3.
SCORES = np.array([[0.0, 0.2, 0.5, 3.0], [0.1, 0.4, 0.9, 1.0]])


def test_the_aggregates_by_hand():
    iqm, median, mean, gap = aggregate(SCORES).value
    assert iqm == pytest.approx((0.2 + 0.4 + 0.5 + 0.9) / 4)
    assert median == pytest.approx((0.3 + 0.7) / 2)
    assert mean == pytest.approx(6.1 / 8)
    assert gap == pytest.approx((1 + 0.9 + 0.8 + 0.6 + 0.5 + 0.1) / 8)


def test_a_profile_counts_the_runs_strictly_above():
    assert profile(SCORES, np.array([-1, 0, 0.45, 1, 3])).value.tolist() == [1, 7 / 8, 4 / 8, 1 / 8, 0]


def test_improvement_by_hand_with_a_tie():
    ours, theirs = np.array([[1.0, 0], [3, 0]]), np.array([[1.0, 5], [2, 5], [4, 5]])
    assert improvement(ours, theirs).value == pytest.approx((2.5 / 6 + 0) / 2)


@pytest.mark.parametrize("seed", range(3))
def test_improvement_is_mann_and_whitneys_statistic(seed):
    ours, theirs = np.split(np.random.default_rng(seed).integers(4, size=(8, 5)).astype(float), [3])
    value, low, high = improvement(ours, theirs)
    assert value == pytest.approx(stats.mannwhitneyu(ours, theirs).statistic.mean() / 15)
    assert value + improvement(theirs, ours).value == pytest.approx(1)
    assert low < value < high


def test_tasks_are_never_resampled():
    value, low, high = aggregate(np.tile([0.0, 0.3, 0.4, 5.0], (3, 1)))
    assert low == pytest.approx(value) and high == pytest.approx(value)


def test_the_interval_is_that_of_every_possible_resample():
    scores = np.array([[0.0, 0.3], [0.2, 0.7], [1.0, 0.8]])
    picks = list(itertools.product(range(3), repeat=3))
    iqms = [stats.trim_mean([*scores[[*a], 0], *scores[[*b], 1]], 0.25) for a in picks for b in picks]
    _, low, high = aggregate(scores)
    assert np.quantile(iqms, 0.01) <= low[0] <= np.quantile(iqms, 0.04)
    assert np.quantile(iqms, 0.96) <= high[0] <= np.quantile(iqms, 0.99)


def test_one_seed_has_no_interval():
    assert np.isnan(aggregate(SCORES[:1])[1:]).all() and np.isnan(improvement(SCORES, SCORES[:1])[1:]).all()


def test_ten_agents_have_colours_that_are_far_apart():
    colours = [np.array(to_rgb(line_style(index)["color"])) for index in range(10)]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colours, 2)) > 0.2
