"""The median over seeds, and how uncertain it is."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

BANDS = {"se": "standard error", "ci": "95% bootstrap interval", "quartiles": "quartiles"}
DEFAULT_BAND = "se"
RESAMPLES = 4_000


class Estimate(NamedTuple):
    """A median and the ends of its band, which are NaN where there is none."""

    median: np.ndarray
    low: np.ndarray
    high: np.ndarray


def estimate(values: np.ndarray, band: str) -> Estimate:
    """The median over the first axis, which is the runs. An infinite value stands for an unsolved run.

    ``se`` is the median plus and minus the standard deviation of its bootstrap distribution, and ``ci``
    is that distribution's middle 95%. With unsolved runs it has no standard deviation, so ``se`` is then
    its middle 68%.
    """
    with np.errstate(invalid="ignore"):  # infinity less infinity is a band that does not exist
        median = np.median(values, axis=0)
        if len(values) == 1:
            low = high = np.full_like(median, np.nan)
        elif band == "quartiles":
            # Interpolating towards an infinity gives NaN.
            method: Any = "linear" if not np.isinf(values).any() else "nearest"
            low, high = np.quantile(values, [0.25, 0.75], axis=0, method=method)
        else:
            medians = np.sort(values, axis=0)[_middle_ranks(len(values))].mean(axis=0)
            if band == "se" and not np.isinf(medians).any():
                error = (medians - median).std(axis=0, ddof=1)  # centred, so that equal runs give exactly 0
                low, high = median - error, median + error
            else:
                ends = [0.16, 0.84] if band == "se" else [0.025, 0.975]
                low, high = np.quantile(medians, ends, axis=0, method="nearest")
    return Estimate(median, *(np.where(np.isnan(median), np.nan, end) for end in (low, high)))


@cache
def _middle_ranks(runs: int) -> np.ndarray:
    """The two middle ranks of each resample, shaped (2, resamples).

    A resample's median depends only on these, so one bootstrap serves every point of every curve.
    """
    rng, middle = np.random.RandomState(0), [(runs - 1) // 2, runs // 2]
    return np.array([np.sort(rng.randint(runs, size=runs))[middle] for _ in range(RESAMPLES)]).T
