"""Training with two of torch's threads beside the same with one, by the clock."""

import time

import gymnasium as gym
import torch as th

from sb3_ext.experiments.speed.bench_agents import NO_EXTRA, build_ours, sample_transitions, training
from sb3_ext.experiments.speed.contests import Contest, named
from sb3_ext.experiments.speed.timing import Choice, Comparison, Work, compare, everything

PEER = "itself on one, by the clock"
CONTESTS = named(
    "approx-rnd, chain",
    "approx-rnd, DoorKey",
    "approx-rnd, MountainCar",
    "approx-rnd, 256-256 on Acrobot",
    "approx-rnd, MinAtar with a CNN",
    "approx-rnd, Atari",
    "bsp, DeepSea 30",
)


def measure(seconds: float, is_chosen: Choice = everything) -> list[Comparison]:
    """Run each side of each comparison for about ``seconds``."""
    names = {f"two cores, {contest.name}": contest for contest in CONTESTS}
    return [_row(name, contest, seconds) for name, contest in names.items() if is_chosen(name)]


def _row(name: str, contest: Contest, seconds: float) -> Comparison:
    try:
        data = sample_transitions(contest.make_env())
    except gym.error.DependencyNotInstalled:
        return Comparison(name, PEER, "steps", skipped=NO_EXTRA)
    two, one = (_with_threads(count, training(build_ours(contest, data))) for count in (2, 1))
    return compare(name, PEER, "steps", two, one, seconds, time.perf_counter)


def _with_threads(count: int, work: Work) -> Work:
    def limited() -> int:
        before = th.get_num_threads()
        th.set_num_threads(count)
        try:
            return work()
        finally:
            th.set_num_threads(before)

    return limited
