"""The greedy policy's performance on fresh episodes."""

import copy
import random
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from gym_hardexplore.checks import check_integer
from gym_hardexplore.envs.oracle import TabularTask
from sb3_ext.experiments.runs import checkpoints
from sb3_ext.experiments.runs.agents import agent_class
from sb3_ext.experiments.runs.environments import episode_limit, make_env
from sb3_ext.experiments.runs.folder import MODEL, SUMMARY, read_config
from sb3_ext.experiments.runs.spec import MAX_EVAL_EPISODES, RunSpec
from sb3_ext.experiments.runs.user_code import with_classes

# For an environment that states no limit, and so may never end an episode.
EPISODE_CAP = 10_000
POLL_SECONDS = 0.2
REPORT_SECONDS = 5.0


def evaluate(
    model: Any,
    spec: RunSpec,
    episodes: int,
    should_stop: Callable[[], bool] | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """Play ``episodes`` greedy episodes in a new copy of the run's environment. Stopped, it gives nothing.

    :param on_progress: called every few seconds, with the episodes that are done and ``episodes``
    """
    check_integer("episodes", episodes, 1, MAX_EVAL_EPISODES)
    returns: list[float] = []
    successes, capped = [], 0
    polled = reported = time.monotonic()
    with make_env(spec) as env:
        env.reset(seed=fresh_seed(spec.seed))
        for _ in range(episodes):
            observation, info = env.reset()
            total, state, ended = 0.0, None, False
            for step in range(episode_limit(env) or EPISODE_CAP):
                if (now := time.monotonic()) > polled + POLL_SECONDS:
                    polled = now
                    if should_stop and should_stop():
                        return {}
                    if on_progress and now > reported + REPORT_SECONDS:
                        reported = now
                        on_progress(len(returns), episodes)
                action, state = greedy_action(model, observation, state, step == 0)
                observation, reward, terminated, truncated, info = env.step(action)
                total += float(reward)
                if ended := terminated or truncated:
                    break
            returns.append(total)
            successes.append(info.get("is_success"))
            capped += not ended
        task = env.unwrapped
    result = {"greedy_return": round(fmean(returns), 6), "greedy_episodes": episodes, "greedy_capped": capped}
    if any(success is not None for success in successes):
        result["greedy_success_rate"] = fmean(bool(success) for success in successes)
    if isinstance(task, TabularTask) and not spec.wrappers and spec.frame_stack == 1:
        states = map(task.observation_of, range(task.n_states))
        actions = [greedy_action(model, state, None, True)[0] for state in states]
        result["greedy_optimality"] = round(task.optimality(actions), 6)
    return result


def evaluate_aside(model: Any, spec: RunSpec, should_stop: Callable[[], bool] | None) -> dict[str, Any]:
    """``evaluate`` during training, which must not notice: an environment or ``predict`` may draw numbers."""
    twin, states = copy.copy(model), (random.getstate(), np.random.get_state())
    for name, value in vars(model).items():
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            setattr(twin, name, copy.deepcopy(value))
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            return evaluate(twin, spec, spec.curve_episodes, should_stop)
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def fresh_seed(run_seed: int, episode: int = 0) -> int:
    """A seed unrelated to training's. It is below 2**32, as NumPy's older generator needs."""
    return int(np.random.SeedSequence(run_seed, spawn_key=(episode,)).generate_state(1)[0])


def load_run(folder: Path) -> tuple[RunSpec, Any]:
    """A run's settings and its final model, or its checkpoint's model if it is unfinished."""
    spec = RunSpec.from_dict(read_config(folder)["run"])
    source = folder if (folder / SUMMARY).exists() else checkpoints.latest(folder)
    if source is None or not (source / MODEL).exists():
        raise ValueError(f"{folder} holds no model; try: hardexplore train --resume {folder}")
    with_classes(spec.agent_args)  # imports the modules that the saved model refers to
    with closing(make_env(spec)) as env:  # so that loading checks the spaces
        return spec, agent_class(spec.agent).load(source / MODEL, env=env)


def greedy_action(model: Any, observation: Any, state: Any, is_first: bool) -> tuple[Any, Any]:
    """An action as the environment takes it, and a recurrent policy's next state."""
    action, state = model.predict(observation, state, np.array([is_first]), deterministic=True)
    return np.asarray(action).item() if isinstance(model.action_space, gym.spaces.Discrete) else action, state
