"""What the floors in pyproject.toml must give. ``make test-oldest`` runs these on them."""

import sys
from importlib.metadata import packages_distributions

import pytest
from threadpoolctl import threadpool_info, threadpool_limits


@pytest.mark.skipif(sys.platform == "darwin", reason="Apple's BLAS cannot be limited")
def test_a_thread_limit_reaches_blas():
    with threadpool_limits(2, "blas"):
        assert 2 in {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_pygame_has_one_provider():
    assert set(packages_distributions()["pygame"]) == {"pygame-ce"}
