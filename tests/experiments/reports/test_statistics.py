import math

import numpy as np
import pytest
from scipy.stats import bootstrap

from sb3_ext.experiments.reports.intervals import BANDS, estimate
from sb3_ext.experiments.reports.look import Look
from sb3_ext.experiments.reports.metrics import Metric, Scaling
from sb3_ext.experiments.reports.scaling import ScalingPlot, fit_power_law
from sb3_ext.experiments.sweeps.tuning import best_setting

STATES, TIME = Metric("unique_states"), Metric("time_to_learn")


@pytest.mark.parametrize("runs", [6, 15])
def test_bands_agree_with_bootstrapping_the_values_themselves(runs):
    values = np.random.default_rng(0).normal(size=(runs, 3))
    plain = bootstrap((values,), np.median, n_resamples=20_000, method="percentile", random_state=1)
    median, low, high = estimate(values, "se")
    np.testing.assert_equal(median, np.median(values, axis=0))
    np.testing.assert_allclose([high - median, median - low], [plain.standard_error] * 2, rtol=0.05)
    _, low, high = estimate(values, "ci")
    medians = plain.bootstrap_distribution.T
    assert ((medians >= low) & (medians <= high)).mean(axis=0).min() > 0.94
    assert ((medians > low) & (medians < high)).mean(axis=0).max() < 0.96


def test_quartiles_are_the_seeds_own():
    assert estimate(np.array([5.0, 1, 2, 4, 3]), "quartiles") == (3, 2, 4)


@pytest.mark.parametrize("band", BANDS)
def test_one_run_has_no_band(band):
    np.testing.assert_equal(tuple(estimate(np.array([4.0]), band)), (4, np.nan, np.nan))


@pytest.mark.filterwarnings("error")
def test_an_unsolved_run_raises_the_median_and_opens_the_interval():
    values = np.array([1, 2, math.inf])
    assert estimate(values, "ci") == (2, 1, math.inf)
    assert estimate(values, "se") == (2, 1, math.inf)  # a resample's median is each end 7 times in 27
    assert estimate(np.array([1, 2, 3, 4, math.inf]), "quartiles") == (3, 2, 4)


def test_one_unsolved_run_of_many_leaves_about_the_same_error_bar():
    solved = estimate(np.arange(1.0, 11), "se")
    np.testing.assert_allclose(estimate(np.array([*range(1, 10), math.inf]), "se"), solved, atol=0.5)


@pytest.mark.parametrize(
    ("metrics", "trials"),
    [
        ([STATES], {"best mean": [[1], [2], [99]], "winner": [[3], [3], [3]]}),
        ([TIME], {"slow": [[9]], "winner": [[3]]}),
        ([TIME], {"lucky": [[1], ["unsolved"], ["failed"]], "winner": [[50], [60], ["unsolved"]]}),
        ([TIME], {"none": [["unsolved"]] * 3, "winner": [[9], ["unsolved"], ["unsolved"]]}),
        ([TIME], {"slow": [[9], ["unsolved"]], "winner": [[3], ["unsolved"]]}),
        ([TIME], {"broken": [["failed"]], "winner": [["unsolved"]]}),
        ([STATES], {"broken": [["failed"]], "winner": [[0]]}),
        ([STATES, TIME], {"slow": [[5, 9]], "winner": [[5, 3]], "fastest": [[4, 1]]}),
        ([STATES], {"lower mean": [[0], [5], [5]], "winner": [[4], [5], [5]]}),
        ([STATES], {"winner": [[5]], "later": [[5]]}),
    ],
)
def test_the_best_setting(metrics, trials):
    assert best_setting(metrics, trials) == "winner"


def test_a_metric_that_does_not_apply_chooses_nothing():
    with pytest.raises(ValueError, match="cannot tune by regret"):
        best_setting([Metric("regret")], {"a": [["n/a"]]})


def test_a_power_law_is_recovered():
    fit = fit_power_law({2: 40, 4: 320, 10: 5_000, 20: math.inf})
    assert (fit.exponent, fit.factor, fit.sizes) == (pytest.approx(3), pytest.approx(5), [2, 4, 10])
    assert str(fit_power_law({2: 40, 4: 320})) == "3.00"
    assert str(fit_power_law({2: 7, 4: 7, 8: 7})) == "0.00 ± 0.00"
    assert fit_power_law({2: 40, 4: math.inf}) is None


def test_a_size_whose_median_is_zero_is_listed_as_left_out():
    plot = ScalingPlot(Look(), Scaling("size", STATES), "se", {"a": {2: [4], 4: [16], 8: [0]}})
    assert plot.table()[1] == ["a", "2.00", "2; 4", "8"]


def test_unsolved_runs_are_counted_in_the_scaling_plot_and_its_table():
    series = {
        "deep": {2: [4, 4, 4], 4: [15, 16, "unsolved"], 8: [64, "unsolved", "failed"]},
        "never": {2: ["unsolved"] * 3},
    }
    plot = ScalingPlot(Look(), Scaling("size", TIME, 3), "ci", series)
    assert plot.table()[1:] == [["deep", "2.00", "2; 4", "8"], ["never", "no fit", "", "2"]]
    strip, _ = plot.figure().axes
    assert [text.get_text() for text in strip.texts] == ["1/3", "2/3", "3/3"]
    assert strip.get_ylabel() == "unsolved,\nfailed"


@pytest.mark.parametrize("band", BANDS)
def test_equal_runs_have_a_band_of_no_width_at_all(band):
    values = np.tile([0.99, 0.033, -100.9], (3, 1))
    for end in estimate(values, band):
        assert end.tolist() == [0.99, 0.033, -100.9]
