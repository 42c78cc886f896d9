"""Everything that determines one training run."""

import math
import re
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from typing import Any

from gym_hardexplore.checks import check_flag, check_integer, check_number
from sb3_ext.agents.registry import merged
from sb3_ext.experiments.runs.arguments import describe

MAX_SEED = 2**32 - 1
MAX_STEPS = 10**9
MAX_EVAL_EPISODES = 100_000
MAX_ENVS = 1_024
MAX_FRAME_STACK = 64
DEFAULT_STEPS = 100_000
DEFAULT_EVAL_EPISODES = 20
DEFAULT_CURVE_EPISODES = 5
DEFAULT_CHECKPOINT_SECONDS = 60.0


@dataclass(frozen=True)
class Budget:
    """How long to train. Given both, the run ends at whichever comes first."""

    steps: int | None = None
    episodes: int | None = None

    def __post_init__(self) -> None:
        if self.steps is None and self.episodes is None:
            raise ValueError("a budget needs steps or episodes")
        for name, value in vars(self).items():
            if value is not None:
                check_integer(name, value, 1, MAX_STEPS)

    def spent(self, steps: int, episodes: int) -> bool:
        """Whether a run that has come this far must end."""
        return steps >= (self.steps or math.inf) or episodes >= (self.episodes or math.inf)

    def __str__(self) -> str:
        return " or ".join(f"{value:,} {name}" for name, value in vars(self).items() if value)


@dataclass(frozen=True)
class Stop:
    """When to end early.

    :param learnt: At DeepSea's time to learn or, given ``"bsuite"``, once bsuite's log would show it.
    :param states: On seeing this many states: ``335``, ``"95%"`` or ``"all"``.
    :param return_above: After the first training episode with a higher return than this.
    """

    learnt: bool | str = False
    states: int | str | None = None
    return_above: float | None = None

    def __post_init__(self) -> None:
        if self.learnt != "bsuite":
            check_flag("learnt", self.learnt)
        if self.states is not None:
            states_needed(self.states, 1)
        if self.return_above is not None:
            check_number("return_above", self.return_above)


@dataclass(frozen=True)
class RunSpec:
    """One agent on one environment with one seed.

    :param full_budget: What schedules such as epsilon's span, if ``budget`` cuts a longer run short.
    :param n_envs: Copies of the environment that train in step. None is the agent's own number.
    :param wrappers: Innermost first, each as ``{"class": "module:Class", "args": {...}}``.
    :param frame_stack: How many observations the agent sees at once.
    :param eval_every: Steps between greedy evaluations during training, each of ``curve_episodes``.
    :param sample: Whether evaluations draw the policy's actions, as PPO's authors do, and are not greedy.
    :param needs_memory: Whether an agent that takes ``memory`` gets it. Resolving moves it to ``agent_args``.
    :param eval_env_args: What differs from ``env_args`` on the held-out levels, for a second evaluation.
    """

    agent: str
    env_id: str
    seed: int = 0
    env_args: dict[str, Any] = field(default_factory=dict)
    agent_args: dict[str, Any] = field(default_factory=dict)
    budget: Budget = field(default_factory=lambda: Budget(steps=DEFAULT_STEPS))
    stop: Stop = field(default_factory=Stop)
    eval_episodes: int = DEFAULT_EVAL_EPISODES
    full_budget: Budget | None = None
    n_envs: int | None = None
    wrappers: list[dict[str, Any]] = field(default_factory=list)
    frame_stack: int = 1
    eval_every: int | None = None
    curve_episodes: int = DEFAULT_CURVE_EPISODES
    sample: bool = False
    needs_memory: bool = False
    eval_env_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_integer("seed", self.seed, 0, MAX_SEED)
        check_integer("eval_episodes", self.eval_episodes, 0, MAX_EVAL_EPISODES)
        check_integer("n_envs", 1 if self.n_envs is None else self.n_envs, 1, MAX_ENVS)
        check_integer("frame_stack", self.frame_stack, 1, MAX_FRAME_STACK)
        check_integer("curve_episodes", self.curve_episodes, 1, MAX_EVAL_EPISODES)
        check_flag("sample", self.sample)
        check_flag("memory", self.needs_memory)
        if self.eval_every is not None:
            check_integer("eval_every", self.eval_every, 1, MAX_STEPS)
            if not self.eval_episodes:
                raise ValueError("eval_every needs eval_episodes of at least 1, for the curve's last point")
        elif self.curve_episodes != DEFAULT_CURVE_EPISODES:
            raise ValueError("curve_episodes needs eval_every")
        if self.eval_env_args and not self.eval_episodes:
            raise ValueError("evaluating with other arguments needs eval_episodes of at least 1")
        for wrapper in self.wrappers:
            if ":" not in wrapper["class"]:
                example = "gymnasium.wrappers:TimeLimit"
                raise ValueError(
                    f'a wrapper must be "module:Class", as in {example!r}, got {wrapper["class"]!r}'
                )
        for name in ("seed", "env"):
            if name in self.agent_args:
                raise ValueError(f"{name} belongs to the run and cannot be an agent argument")

    def cut(self, limit: Budget) -> "RunSpec":
        """The start of this run, up to ``limit``. Its schedules span what they did."""
        pairs = (self.budget.steps, limit.steps), (self.budget.episodes, limit.episodes)
        budget = Budget(*(min(filter(None, pair), default=None) for pair in pairs))
        if budget == self.budget:
            return self
        return replace(self, budget=budget, full_budget=self.full_budget or self.budget)

    def held_out(self) -> "RunSpec":
        """This run as if it were on the held-out levels, which must not be the ones that it trains on."""
        env_args = merged(self.env_args, self.eval_env_args)
        if env_args == self.env_args:
            raise ValueError(
                f"the evaluation arguments ({describe(self.eval_env_args)}) are those of training, "
                "so nothing is held out"
            )
        return replace(self, env_args=env_args, eval_env_args={})

    def to_dict(self) -> dict[str, Any]:
        """Plain data. A run's folder is named by a hash of it, so an unused field is left out."""
        unused: dict[str, Any] = {"full_budget": None, "n_envs": None, "wrappers": [], "frame_stack": 1}
        unused |= {"sample": False, "needs_memory": False, "eval_env_args": {}}
        data = {name: value for name, value in asdict(self).items() if (name, value) not in unused.items()}
        if self.eval_every is None:
            del data["eval_every"], data["curve_episodes"]
        if self.stop.return_above is None:
            del data["stop"]["return_above"]
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "RunSpec":
        """The inverse of ``to_dict``."""
        budgets = {name: Budget(**data[name]) for name in ("budget", "full_budget") if data.get(name)}
        return cls(**{**data, **budgets, "stop": Stop(**data["stop"])})


def steps_between(every: Any, budget: Budget) -> Any:
    """The number of steps that ``5000`` or ``"10%"`` of the budget stands for."""
    if not isinstance(every, str):
        return every
    if every.replace("_", "").isdecimal():
        return int(every)
    if not (share := _share(every)):
        raise ValueError(f'eval_every must be a number of steps, or a share such as "10%", got {every!r}')
    if budget.steps is None:
        raise ValueError(f"eval_every = {every!r} needs a budget in steps; give a number of steps instead")
    return math.ceil(share * budget.steps)


def states_needed(target: int | str, n_states: int | None) -> int:
    """The number of states that ``335``, ``"95%"`` or ``"all"`` stands for."""
    text = "100%" if target == "all" else str(target)
    if re.fullmatch(r"[1-9][0-9]*", text):
        return int(text)
    if not (share := _share(text)):
        raise ValueError(f'states must be a count above 0, a share such as "95%", or "all", got {target!r}')
    if n_states is None:
        raise ValueError(f"{target!r} of the states needs an environment with n_states; give a count instead")
    return math.ceil(share * n_states)


def _share(text: str) -> Fraction | None:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?%", text)
    return Fraction(match[1]) / 100 if match and 0 < Fraction(match[1]) <= 100 else None
