"""Every setting of the DQN agents, with its default and its check."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from gym_hardexplore.checks import check_choice, check_flag, check_integer, check_number, check_positive

MAX_BETAS = 64
# The parts that read a setting. An agent that lacks the part refuses the setting.
ALL, TASK, BETAS, NOVELTY, BONUS, ENSEMBLE = "all", "task", "betas", "novelty", "bonus", "ensemble"


def _setting(reader: str, default: Any, check: Callable[..., Any], *limits: Any, fixed: bool = False) -> Any:
    """:param fixed: whether the networks or the buffer are built from it, so that it cannot change later"""
    metadata = {"reader": reader, "check": lambda name, value: check(name, value, *limits), "fixed": fixed}
    return field(default=default, metadata=metadata)


def _share(name: str, value: Any) -> float:
    return check_number(name, value, 0, 1)


def _chance(name: str, value: Any) -> float:
    return _share(name, check_positive(name, value))


def _optional(name: str, value: Any, check: Callable[..., Any], *limits: Any) -> Any:
    return None if value is None else check(name, value, *limits)


def _rate(name: str, value: Any) -> Any:
    return value if callable(value) else check_number(name, value, 0)


def _limit(name: str, value: Any) -> float:
    return value if value == math.inf else check_positive(name, value)


def _frequency(name: str, value: Any) -> Any:
    check_integer(name, value[0] if isinstance(value, tuple | list) else value, 1)
    return tuple(value) if isinstance(value, list) else value  # TOML and JSON have only lists


def _betas(name: str, value: Any) -> tuple[float, ...]:
    given = value if isinstance(value, Iterable) else [value]
    betas = tuple(check_number("each of betas", beta, 0) for beta in given)
    if not 1 <= len(betas) <= MAX_BETAS or list(betas) != sorted(set(betas), reverse=True):
        raise ValueError(f"betas must be 1 to {MAX_BETAS} different numbers, largest first, got {betas}")
    return betas


@dataclass(kw_only=True)
class Config:
    """The settings of the DQN agents. Give any by name to a constructor, or set it on a model later.

    An agent's class says where its defaults differ, and ``model.settings()`` gives the values in force.
    Those that are not described here mean what they do in Stable-Baselines3's DQN.

    :param buffer_size: by default 500,000 with ``memory``, and no more images than fit in 2 GB
    :param gradient_steps: by default one for each parallel env at construction, to keep the update rate,
        or four for each with a ``Box`` of actions and no ``action_levels``
    :param n_steps: the length of a replayed sequence or, in a published algorithm, of an n-step return.
        With ``memory`` it is 16 by default, and in one batch of four a sequence is four times as long
    :param exploration_fraction: a share of the first ``learn``'s steps, so a later one never raises epsilon.
        It is 0.1, as in Stable-Baselines3, if ``exploration_initial_eps`` is given
    :param tau: 1, as in Stable-Baselines3, if ``target_update_interval`` is given
    :param input_scale: root mean square of the centred inputs, as measured over the warm-up. An entry that
        later proves far off is scaled afresh. None leaves the inputs as they are, and is the default for a
        features extractor of your own
    :param action_levels: how many values each dimension of a ``Box`` action takes, from its low to its high.
        By default it takes any value, or 3 in a published algorithm
    :param memory: give Q_task a learnt recurrence. ``predict`` then needs its ``state``
    :param double_q: let the online network choose the action in the target
    :param advantage_coef: share of the action gap taken off the target (Bellemare et al. 2016)
    :param loss: ``"mse"`` or ``"huber"``, which all but ignores rare large errors such as a fatal step's
    :param recent_fraction: share of replay drawn from the last 500 transitions
    :param distinct_fraction: share of replay drawn evenly over distinct state-action pairs
    :param loop_penalty: when acting, taken off for each time that this very observation and action have
        occurred in this episode

    Q_task, which ``two_values=False`` and ``bounded=False`` do without:

    :param denoise: if the warm-up shows white noise in the observations, judge what is new without it
    :param forced_tries: once no new state-action pairs turn up, some episodes take any action that has had
        fewer than this times sqrt(N) of its state's N visits
    :param hold_actions: once no action has changed the observation, exploring holds one for a while
    :param trial_share: of the exploiting steps, for trials of the candidates. With 0, ``predict`` stays plain
    :param repeat_penalty: what a candidate that avoids repeats takes off an action, in the rewards' unit, for
        each time that the episode has tried it on the same observation. With 0 there is no such candidate
    :param loop_cost: the share of a positive hurried value that a step loses if its episode comes back to the
        observation that it left. With hindsight, any other step loses a quarter as much
    :param cut_trace: how much of the next step's error a target takes in, where that action was not
        greedy. It applies only while new state-action pairs turn up
    :param best_fraction: share of replay drawn from the steps of the 100 best episodes
    :param ending_fraction: share of replay that leads up to a termination, for the hurried estimate alone.
        It is an eighth by default with ``memory``, whose worth often shows only there
    :param input_decay: weight decay, as AdamW's, of the first linear layer and of a grid's filters
    :param memory_decay_steps: after n steps, the weights that read a memory have a decay of (this / n)^3, up
        to 50, so that it does not learn a few episodes' luck by heart. It is 0 for weights trained elsewhere
    :param centre_rewards: take the warm-up's usual reward off every reward, which keeps the best policy
    :param compress_outliers: a ruinous loss or a lone jackpot is held on a logarithmic scale
    :param clip_values: keep V(s') within what the rewards seen allow

    Exploring by a second value, which is Q_novel or an ensemble:

    :param betas: its weights, largest first. Episodes with the last are the exploiting ones
    :param exploit_share: of the steps, for exploiting, while that does worse than the best episode
    :param exploit_payoff: it gets less while under this share of its episodes beat the worst one

    Q_novel, which needs a bonus and two values:

    :param first_visits_only: it earns a bonus only on reaching an observation that is new to the episode
        (Zhang et al. 2021)
    :param focus: on a grid, the bonus heeds most the cells that an action changes by themselves
    :param curiosity: its weight in the curious candidate, which trials may choose. 0 leaves that one out
    :param carry_on: it bootstraps over a termination into the next episode, so it has no cause to avoid one.
        Over one that pays more than any other kind of step, it bootstraps from the state that it was in
    :param novelty_advantage: as ``advantage_coef``, which is then Q_task's alone
    """

    learning_rate: Any = _setting(ALL, 1e-3, _rate)
    buffer_size: int = _setting(ALL, 200_000, check_integer, 1, fixed=True)
    learning_starts: float = _setting(ALL, 200, lambda name, value: check_number(name, value, 0) and value)
    batch_size: int = _setting(ALL, 64, check_integer, 1, 65_536)
    tau: float = _setting(ALL, 0.1, _share)
    gamma: float = _setting(ALL, 0.99, _share)
    train_freq: Any = _setting(ALL, 1, _frequency)
    gradient_steps: int = _setting(ALL, 1, check_integer, -1)
    n_steps: int = _setting(ALL, 8, check_integer, 1, 1000)
    target_update_interval: int = _setting(ALL, 4, check_integer, 1)
    exploration_fraction: float = _setting(ALL, 0.0, check_number, 0)
    exploration_initial_eps: float = _setting(ALL, 1.0, _share)
    exploration_final_eps: float = _setting(ALL, 0.01, _share)
    max_grad_norm: float = _setting(ALL, 10.0, _limit)
    seed: int | None = _setting(ALL, None, _optional, check_integer, 0, 2**32 - 1)

    input_scale: float | None = _setting(ALL, 1.0, _optional, check_positive, fixed=True)
    action_levels: int | None = _setting(ALL, None, _optional, check_integer, 2, 1000, fixed=True)
    memory: bool = _setting(ALL, False, check_flag, fixed=True)
    double_q: bool = _setting(ALL, False, check_flag)
    advantage_coef: float = _setting(ALL, 0.8, _share)
    loss: str = _setting(ALL, "mse", check_choice, ("huber", "mse"))
    recent_fraction: float = _setting(ALL, 0.25, _share)
    distinct_fraction: float = _setting(ALL, 0.5, _share)
    loop_penalty: float = _setting(ALL, 0.2, check_number, 0)

    denoise: bool = _setting(TASK, True, check_flag, fixed=True)
    forced_tries: float = _setting(TASK, 3.0, check_number, 0)
    hold_actions: bool = _setting(TASK, True, check_flag)
    trial_share: float = _setting(TASK, 0.5, _share)
    repeat_penalty: float = _setting(TASK, 0.02, check_number, 0)
    loop_cost: float = _setting(TASK, 0.2, _share)
    cut_trace: float = _setting(TASK, 0.24, _share)
    best_fraction: float = _setting(TASK, 0.25, _share)
    ending_fraction: float = _setting(TASK, 0.0, _share)
    input_decay: float = _setting(TASK, 0.0, check_number, 0)
    memory_decay_steps: int = _setting(TASK, 20_000, check_integer, 0)
    centre_rewards: bool = _setting(TASK, True, check_flag)
    compress_outliers: bool = _setting(TASK, True, check_flag, fixed=True)
    clip_values: bool = _setting(TASK, True, check_flag)

    betas: tuple[float, ...] = _setting(BETAS, (1e4, 0.3, 0.01), _betas)
    exploit_share: float = _setting(BETAS, 0.6, _share)
    exploit_payoff: float = _setting(BETAS, 0.2, _share)
    first_visits_only: bool = _setting(NOVELTY, True, check_flag)
    focus: bool = _setting(NOVELTY, True, check_flag, fixed=True)
    curiosity: float = _setting(NOVELTY, 0.3, check_number, 0)
    carry_on: bool = _setting(NOVELTY, True, check_flag)
    novelty_advantage: float = _setting(NOVELTY, 0.75, _share)

    action_coef: float = _setting(BONUS, 0.0, check_number, 0)
    bootstrap_coef: float = _setting(BONUS, 0.0, check_number, 0)
    reward_coef: float = _setting(BONUS, 0.0, check_number, 0)
    scale_with_reward: bool = _setting(BONUS, True, check_flag)
    thompson: bool = _setting(BONUS, False, check_flag)

    n_members: int = _setting(ENSEMBLE, 1, check_integer, 1, 1000, fixed=True)
    prior_scale: float = _setting(ENSEMBLE, 0.0, check_number, 0, fixed=True)
    prior_l2: float = _setting(ENSEMBLE, 0.0, check_number, 0, fixed=True)
    mask_prob: float = _setting(ENSEMBLE, 1.0, _chance, fixed=True)
    reward_noise: float = _setting(ENSEMBLE, 0.0, check_number, 0, fixed=True)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, SETTINGS[name]["check"](name, value))


SETTINGS = {each.name: each.metadata for each in fields(Config)}
# Without Q_task's corrections, a long return would hold the results of exploring.
PUBLISHED = {"n_steps": 1, "advantage_coef": 0.0, "action_levels": 3}
PUBLISHED |= {"denoise": False, "focus": False, "forced_tries": 0.0}
WITH_MEMORY = {"buffer_size": 500_000, "n_steps": 16, "ending_fraction": 0.125}


def names_read_by(readers: Iterable[str]) -> list[str]:
    return [name for name, setting in SETTINGS.items() if setting["reader"] in {ALL, *readers}]
