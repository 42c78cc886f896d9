"""The greedy policy's performance on fresh episodes."""

import copy
import inspect
import random
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch

from gym_hardexplore.checks import check_integer
from gym_hardexplore.envs.oracle import OracleMDP, TabularTask
from gym_hardexplore.envs.oracle_model import looks_of
from sb3_ext.acting.mask_sources import mask_of
from sb3_ext.experiments.runs import checkpoints
from sb3_ext.experiments.runs.agents import agent_class
from sb3_ext.experiments.runs.arguments import describe
from sb3_ext.experiments.runs.environments import episode_limit, make_env
from sb3_ext.experiments.runs.folder import MODEL, SUMMARY, read_config
from sb3_ext.experiments.runs.spec import MAX_EVAL_EPISODES, RunSpec
from sb3_ext.experiments.runs.user_code import with_classes

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

# For an environment that states no limit, and so may never end an episode.
EPISODE_CAP = 10_000
POLL_SECONDS = 0.2
REPORT_SECONDS = 5.0


class Player:
    """Plays episodes a step at a time, for evaluation and for films. It is greedy, or ``samples``."""

    def __init__(self, model: "BaseAlgorithm", env: gym.Env, samples: bool = False) -> None:
        self.model, self.env, self.samples = model, env, samples
        self.limit = episode_limit(env) or EPISODE_CAP
        self._takes_masks = _takes_masks(type(model))
        if isinstance(env.unwrapped, TabularTask):
            env.unwrapped.skip_to_final_rewards()

    def start(self, seed: int | None = None) -> None:
        self._observation, self.info = self.env.reset(seed=seed)
        self.steps, self.episode_return, self.ended = 0, 0.0, False
        self._state: Any = None

    def step(self) -> None:
        masks = self._masks(self._observation)
        action, self._state = next_action(
            self.model, self._observation, self._state, self.steps == 0, masks, self.samples
        )
        self._observation, reward, terminated, truncated, self.info = self.env.step(action)
        self.steps += 1
        self.episode_return += float(reward)
        self.ended = terminated or truncated

    def optimality(self, task: TabularTask) -> float:
        """The greedy policy's exact score on its environment, which is ``task`` with nothing changed."""

        def act(observation: Any, info: dict[str, Any], carry: Any) -> tuple[Any, Any]:
            self.info, state = info, carry and carry[0]
            action, state = next_action(
                self.model, observation, state, carry is None, self._masks(observation)
            )
            return action, [state]  # a state of None must not look like an episode's start

        # Where states look alike, what ``predict`` carries can help or harm, and so must be scored too.
        if isinstance(task, OracleMDP) and task.task.looks is not None:
            return task.played_optimality(act)
        # A memory has never met most states on an episode's first step.
        if getattr(self.model, "memory", False):
            return task.played_optimality(act, is_exact=False)
        _, states = np.unique(looks_of(task.task), return_index=True)
        return task.optimality([act(task.observation_of(s), task.info_of(s), None)[0] for s in states])

    @property
    def is_over(self) -> bool:
        """Whether the episode has ended, or must be cut off."""
        return self.ended or self.steps >= self.limit

    def _masks(self, observation: Any) -> np.ndarray | None:
        return mask_of(self.env, observation, self.info) if self._takes_masks else None


def _takes_masks(kind: type) -> bool:
    """Whether ``predict`` takes ``action_masks``, following its ``**kwargs`` up to the parents."""
    for method in (vars(cls)["predict"] for cls in kind.__mro__ if "predict" in vars(cls)):
        parameters = inspect.signature(method).parameters
        if "action_masks" in parameters or all(p.kind != p.VAR_KEYWORD for p in parameters.values()):
            return "action_masks" in parameters
    return False


def evaluate(
    model: "BaseAlgorithm",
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
        player = Player(model, env, spec.sample)
        for _ in range(episodes):
            player.start()
            while not player.is_over:
                if (now := time.monotonic()) > polled + POLL_SECONDS:
                    polled = now
                    if should_stop and should_stop():
                        return {}
                    if on_progress and now > reported + REPORT_SECONDS:
                        reported = now
                        on_progress(len(returns), episodes)
                player.step()
            returns.append(player.episode_return)
            successes.append(player.info.get("is_success"))
            capped += not player.ended
        task = env.unwrapped
    result = {"greedy_return": round(fmean(returns), 6), "greedy_episodes": episodes, "greedy_capped": capped}
    if any(success is not None for success in successes):
        result["greedy_success_rate"] = fmean(bool(success) for success in successes)
    if isinstance(task, TabularTask) and not spec.wrappers and spec.frame_stack == 1:
        result["greedy_optimality"] = round(player.optimality(task), 6)
    return result


def evaluate_with_held_out(
    model: "BaseAlgorithm",
    spec: RunSpec,
    should_stop: Callable[[], bool] | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Any]:
    """``evaluate`` on the training levels and then on any held-out ones, whose figures are ``held_out_``."""
    result = evaluate(model, spec, spec.eval_episodes, should_stop, on_progress)
    if not result or not spec.eval_env_args:
        return result
    if not (other := evaluate(model, spec.held_out(), spec.eval_episodes, should_stop, on_progress)):
        return {}
    renamed = {name.replace("greedy_", "held_out_"): value for name, value in other.items()}
    return result | {"held_out_args": describe(spec.eval_env_args)} | renamed


def evaluate_aside(
    model: "BaseAlgorithm", spec: RunSpec, should_stop: Callable[[], bool] | None
) -> dict[str, Any]:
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


def next_action(
    model: "BaseAlgorithm",
    observation: Any,
    state: Any,
    is_first: bool,
    masks: Any = None,
    samples: bool = False,
) -> tuple[Any, Any]:
    """An action as the environment takes it, and the policy's next state."""
    legal = {} if masks is None else {"action_masks": np.asarray(masks)}
    action, state = model.predict(
        observation, state, np.array([is_first]), deterministic=not samples, **legal
    )
    return np.asarray(action).item() if isinstance(model.action_space, gym.spaces.Discrete) else action, state
