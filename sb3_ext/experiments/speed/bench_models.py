"""What else a user waits for, beside stock DQN: predicting, saving, loading and a program's first step."""

import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from typing import Any

import gymnasium as gym
from stable_baselines3 import DQN

from sb3_ext.experiments.speed.bench_agents import (
    NO_EXTRA,
    Transition,
    build_ours,
    build_peer,
    sample_transitions,
    stacked,
    training,
)
from sb3_ext.experiments.speed.contests import CAR, Contest, named
from sb3_ext.experiments.speed.timing import Choice, Comparison, Work, compare, everything

CALLS, BATCH = 100, 64
PEER, FIRST_STEP = "SB3 DQN", "first step of hardexplore train, by the clock"
# Each program stops at once on its first step, so that neither is timed saving or drawing.
_STOP = """
import os, gymnasium.envs.classic_control as tasks
tasks.MountainCarEnv.step = lambda *_: os._exit(0)
"""
_OURS = f"from sb3_ext.cli import main; main(['train', 'approx-rnd', '{CAR}']); os._exit(1)"
_THEIRS = f"from stable_baselines3 import DQN; DQN('MlpPolicy', '{CAR}').learn(1); os._exit(1)"
CONTESTS = named("approx-rnd, MountainCar", "approx-rnd, MinAtar with a CNN")


def measure(seconds: float, is_chosen: Choice = everything) -> list[Comparison]:
    """Run each side of each comparison for about ``seconds``."""
    rows = [row for contest in CONTESTS for row in _rows(contest, seconds, is_chosen)]
    if is_chosen(FIRST_STEP):
        programs = _starting(_OURS), _starting(_THEIRS)
        rows.append(compare(FIRST_STEP, PEER, "programs", *programs, seconds, time.perf_counter))
    return rows


def _rows(contest: Contest, seconds: float, is_chosen: Choice) -> Iterator[Comparison]:
    uses = {f"{use}, {contest.place}": rest for use, rest in USES.items()}
    if not (chosen := list(filter(is_chosen, uses))):
        return
    try:
        data = sample_transitions(contest.make_env())
    except gym.error.DependencyNotInstalled:
        yield from (Comparison(name, PEER, uses[name][0], skipped=NO_EXTRA) for name in chosen)
        return
    ours = build_ours(contest, data)
    theirs = build_peer(DQN, ours, contest, data)
    for model in (ours, theirs):
        training(model)()
    for name in chosen:
        unit, work = uses[name]
        yield compare(name, PEER, unit, work(ours, data), work(theirs, data), seconds)


def _predicting(model: Any, data: list[Transition]) -> Work:
    return _calls(model, [step.observation for step in data])


def _predicting_with_state(model: Any, data: list[Transition]) -> Work:
    """As ``evaluate_policy`` calls it."""
    steps = cycle([(stacked([step.observation]), stacked([i % CALLS == 0])) for i, step in enumerate(data)])

    def work() -> int:
        state = None
        for observation, starts in islice(steps, CALLS):
            _, state = model.predict(observation, state, starts, deterministic=True)
        return CALLS

    return work


def _predicting_batches(model: Any, data: list[Transition]) -> Work:
    starts = range(0, len(data) - BATCH, BATCH)
    return _calls(model, [stacked([step.observation for step in data[at : at + BATCH]]) for at in starts])


def _calls(model: Any, observations: list[Any]) -> Work:
    each = cycle(observations)

    def work() -> int:
        for observation in islice(each, CALLS):
            model.predict(observation, deterministic=True)
        return CALLS

    return work


def _saving(model: Any, data: list[Transition]) -> Work:
    def work() -> int:
        model.save(io.BytesIO())
        return 1

    return work


def _loading(model: Any, data: list[Transition]) -> Work:
    model.save(file := io.BytesIO())

    def work() -> int:
        type(model).load(io.BytesIO(file.getvalue()), device="cpu")
        return 1

    return work


USES: dict[str, tuple[str, Callable[[Any, list[Transition]], Work]]] = {
    "predict on one observation": ("calls", _predicting),
    "predict with its state": ("calls", _predicting_with_state),
    f"predict on {BATCH}": ("calls", _predicting_batches),
    "save": ("files", _saving),
    "load": ("files", _loading),
}


def _starting(program: str) -> Work:
    def work() -> int:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(
                [sys.executable, "-c", _STOP + program], cwd=folder, capture_output=True, check=True
            )
        return 1

    return work
