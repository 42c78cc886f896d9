"""The arguments of every deep agent. An agent's class adds its own as fields, and may change defaults."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, TypeVar, cast

import torch as th
from stable_baselines3 import DQN, dqn
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.type_aliases import Schedule

from gym_hardexplore.checks import argument_names, check_choice, without_numpy
from sb3_ext.agents.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_ext.agents.validation import check_spaces
from sb3_ext.buffers import TransitionBuffer

STOCK_POLICIES: dict[Any, type[MlpPolicy]] = {
    dqn.MlpPolicy: MlpPolicy,
    dqn.CnnPolicy: CnnPolicy,
    dqn.MultiInputPolicy: MultiInputPolicy,
}

T = TypeVar("T")


@dataclass(eq=False)
class Auto:
    """An argument that was left out."""

    usual: Any

    def __repr__(self) -> str:
        return f"auto({self.usual!r})"


def auto(usual: T) -> T:
    """A default that gives way where the observations or another argument call for a different one."""
    return cast(T, Auto(usual))


def usual_defaults(cls: Any) -> dict[str, Any]:
    """Each argument's default, or the usual one where it is ``auto``."""
    return {field.name: getattr(field.default, "usual", field.default) for field in fields(cls)}


@dataclass(eq=False, repr=False)
class DQNSettings(DQN):
    """Stable-Baselines3's DQN arguments, with defaults for exploration, and these besides.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"`` or ``"MultiInputPolicy"``
    :param env: an environment, a ``VecEnv`` or an id
    :param buffer_size: None is 200,000, or as many images as fit in 2 GB if that is fewer
    :param gradient_steps: None is one for each parallel env at construction, to keep the update rate
    :param n_steps: steps of reward in each target or, with two values or bounded ones, in a replayed run
    :param exploration_fraction: a share of the first ``learn``'s steps, so a later one never raises epsilon
    :param double_q: let the online network choose the action in the target
    :param advantage_coef: share of the action gap taken off the target (Bellemare et al. 2016)
    :param loss: ``"mse"`` or ``"huber"``, which all but ignores rare large errors such as a fatal step's
    :param recent_fraction: share of each batch drawn from the last ``recent_steps`` transitions
    :param distinct_fraction: share of the rest drawn evenly over distinct (observation, action) pairs
    :param input_scale: root mean square of the centred inputs, as measured over the first
        ``learning_starts`` steps. An entry that later proves far off is scaled afresh. None leaves the
        inputs as they are
    :param device: ``"auto"`` is the CPU for a network that the compiled learner takes, or else any GPU
    """

    policy: Any
    env: Any
    _: KW_ONLY
    learning_rate: float | Schedule = 5e-4
    buffer_size: Any = None
    learning_starts: int = 200
    batch_size: int = 64
    tau: float = 1.0
    gamma: float = 0.98
    train_freq: Any = 1
    gradient_steps: Any = None
    replay_buffer_class: type[TransitionBuffer] | None = None
    replay_buffer_kwargs: Any = None
    optimize_memory_usage: bool = False
    n_steps: int = 2
    target_update_interval: int = 4
    exploration_fraction: float = 0.0
    exploration_initial_eps: float = 1.0
    exploration_final_eps: float = 0.02
    max_grad_norm: float = 10.0
    double_q: bool = True
    advantage_coef: float = 0.7
    loss: str = "mse"
    recent_fraction: float = 0.5
    recent_steps: int = 500
    distinct_fraction: float = 0.0
    input_scale: float | None = 0.5
    stats_window_size: int = 100
    tensorboard_log: str | None = None
    policy_kwargs: Any = None
    verbose: int = 0
    seed: int | None = None
    device: th.device | Any = "auto"
    _init_setup_model: bool = True

    def __post_init__(self) -> None:
        if self.env is not None:
            self.env = maybe_make_env(self.env, self.verbose)
            check_spaces(type(self).__name__, self.env)
        if isinstance(self.policy, str):
            check_choice("policy", self.policy, self.policy_aliases)
        self._is_new = vars(self).pop("_init_setup_model")  # a loaded model must be built as it was
        self._picks_device = self.device == "auto"
        suited = self._suited_defaults()
        for name, value in list(vars(self).items()):
            setattr(
                self, name, suited.get(name, value.usual) if isinstance(value, Auto) else without_numpy(value)
            )
        stock = {name: vars(self).pop(name) for name in argument_names(DQN) if name in vars(self)}
        stock["policy"] = STOCK_POLICIES.get(stock["policy"], stock["policy"])
        stock["replay_buffer_class"] = stock["replay_buffer_class"] or TransitionBuffer
        if isinstance(stock["train_freq"], list):  # as TOML and JSON hold it
            stock["train_freq"] = tuple(stock["train_freq"])
        DQN.__init__(self, **stock, _init_setup_model=False)

    def _suited_defaults(self) -> dict[str, Any]:
        """What replaces the ``auto`` defaults of this agent."""
        return {}
