"""DQN with an exploration bonus."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from gym_hardexplore.checks import check_flag, check_number
from sb3_ext.agents.core import LOGGED_STEPS
from sb3_ext.agents.defaults import ALONE, NO_BONUS, TWO_VALUE_APPROX_RND, coefficients_for, defaults_for
from sb3_ext.agents.settings import DQNSettings, auto, usual_defaults
from sb3_ext.agents.two_values import TwoValueCore
from sb3_ext.bonuses.approx_rnd import ApproxRND
from sb3_ext.bonuses.base import Bonus
from sb3_ext.bonuses.driver import BonusDriver, NewSteps, bonus_class, bonus_options, full_arguments
from sb3_ext.buffers import Windows
from sb3_ext.networks.extractors import SmallImageExtractor
from sb3_ext.observations import ObservationBatch

# A bonus that is not stored catches up on the warm-up's transitions this many at a time.
CATCH_UP_SIZE = 8


@dataclass(eq=False, repr=False)
class BonusDQN(TwoValueCore):
    """DQN with a bonus b, used in up to three places. With two values, Q below is Q_novel.

    The ``auto`` defaults are those for two values and short observations. With one value they are
    ``BaseDQN``'s, and ``settings()`` gives the ones in force. ``TwoValueCore``, ``TaskValueCore`` and
    ``DQNSettings`` describe the other arguments.

    :param bonus: ``"approx_rnd"``, ``"rnd"``, ``"count"``, ``"noveld"``, ``"e3b"``, ``"icm"``, a ``Bonus``
        subclass, or None for plain DQN
    :param bonus_kwargs: passed to the bonus
    :param action_coef: act on Q(s, a) + action_coef b(s, a). None is 1 (3 with one value), or 0 for a
        bonus that cannot rank actions
    :param bootstrap_coef: the target's max is over Q(s', a') + bootstrap_coef b(s', a'). None as above
    :param reward_coef: learn from r + reward_coef b. None is 0, or 0.1 for a bonus that cannot rank actions
        (0.001 for E3B)
    :param bonus_alone: add nothing to the bonus: no ``loop_penalty``, ``revisit_penalty``,
        ``first_visits_only``, ``denoise`` or ``forced_tries``
    :param loop_penalty: None is 0.2; 0 with no bonus, and 0.1 with one value if it cannot rank actions
    :param scale_with_reward: weigh exploration against the largest reward seen, not against a reward of 1.
        With one value, it multiplies ``action_coef``, ``bootstrap_coef`` and ``loop_penalty`` if above 1
    :param thompson: act on one of approximate RND's k signed errors for a whole episode, not on b
    """

    FAMILY = "BonusDQN"

    bonus: Any = None
    bonus_kwargs: Any = None
    action_coef: Any = None
    bootstrap_coef: Any = None
    reward_coef: Any = None
    _: KW_ONLY
    bonus_alone: bool = False
    scale_with_reward: bool = True
    thompson: bool = False
    learning_rate: float | Schedule = auto(1e-3)
    batch_size: int = auto(64)
    tau: float = auto(0.1)
    gamma: float = auto(0.99)
    train_freq: Any = auto(1)
    n_steps: int = auto(8)
    exploration_final_eps: float = auto(0.01)
    double_q: bool = auto(False)
    advantage_coef: float = auto(0.8)
    loss: str = auto("mse")
    recent_fraction: float = auto(0.25)
    distinct_fraction: float = auto(0.5)
    input_scale: float | None = auto(1.0)
    input_decay: float = auto(0.0)
    denoise: bool = auto(True)

    def __post_init__(self) -> None:
        self.bonus_type, self.bonus_kwargs = vars(self).pop("bonus"), dict(self.bonus_kwargs or {})
        self.two_values = self.two_values is None or self.two_values
        self.optimism_scale = 1.0
        super().__post_init__()

    def _suited_defaults(self) -> dict[str, Any]:
        if not self.two_values:
            return usual_defaults(DQNSettings)
        # An older file must not gain a default.
        by_size = defaults_for(self.env.observation_space) if self._is_new and self.env else {}
        return by_size | (NO_BONUS if not self._has_bonus() else ALONE if self.bonus_alone else {})

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> Self:
        if "bonus" in kwargs:
            raise ValueError("load() cannot change the bonus; to switch it off, set its coefficients to 0")
        if "bonus_alone" in kwargs:
            raise ValueError(f"load() cannot change bonus_alone; set {', '.join(ALONE)} themselves")
        return super().load(*args, **kwargs)

    def get_parameters(self) -> dict[str, dict]:
        scale = th.tensor(self.optimism_scale, dtype=th.float64)
        return super().get_parameters() | ({} if self.two_values else {"optimism": {"scale": scale}})

    def _take_own_parameters(self, parameters: dict[str, Any], data: dict[str, Any] | None) -> None:
        super()._take_own_parameters(parameters, data)
        scale = self.optimism_scale if data is None else data.get("optimism_scale", 1.0)
        self.optimism_scale = float(parameters.pop("optimism", {"scale": scale})["scale"])

    def bonus_values(self, observation: Any) -> np.ndarray:
        """b for one observation or a batch, as ``predict`` takes them: (..., actions), or (..., 1).

        Under ``VecNormalize``, give a count bonus the original observation: that is what it counts.
        """
        if self.bonus is None:
            raise ValueError("this agent has no bonus")
        return self._inspect(self.bonus, observation, self._denoiser)

    def _setup_model(self) -> None:
        super()._setup_model()
        if not self._has_bonus() and self.bonus_kwargs:
            raise ValueError("bonus_kwargs were given, but bonus is None")
        self._driver: Any = self._make_driver(bonus_class(self.bonus_type)) if self._has_bonus() else None
        self.bonus = self._driver and self._driver.bonus
        self._resolve_coefficients()
        self._error_rows = np.zeros(self.n_envs, np.int64)

    def _make_driver(self, kind: type[Bonus]) -> BonusDriver:
        # A bonus that never follows the network gets a plain one, whose gradients are cheap and not zero.
        is_frozen = issubclass(kind, ApproxRND) and self.bonus_kwargs.get("features", "frozen") == "frozen"
        source = self.q_net
        if self.two_values:
            source = self.policy.make_feature_net() if is_frozen else self.policy.novelty_net
        extractor = source.features_extractor
        if type(extractor) is FlattenExtractor:
            extractor = extractor.flatten  # a bonus can recognise torch's own layer
        network = nn.Sequential(source.scaler, extractor, *source.q_net)
        space, suited = (
            self.observation_space,
            dict[str, Any](TWO_VALUE_APPROX_RND if self.two_values else {}),
        )
        if isinstance(space, spaces.Box):
            suited["convolutional"] = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
        if isinstance(extractor, SmallImageExtractor):
            suited["channels_last"] = extractor.cnn.channels_last
        elif not self._is_new:
            suited["channels_last"] = None  # as its layers were built, if the file does not say
        self.bonus_kwargs = full_arguments(kind, self.bonus_kwargs, suited, space)
        example = self._batch([bytes(self.replay_buffer.codec.dense_bytes)])
        return BonusDriver(kind, self.bonus_kwargs, space, self.action_space, example, network)

    def _resolve_coefficients(self) -> None:
        bonus, name_of_bonus = self.bonus, type(self.bonus).__name__
        defaults = coefficients_for(bonus, self.two_values)
        if check_flag("bonus_alone", self.bonus_alone) and self._is_new:
            if bonus is None:
                raise ValueError("bonus_alone is True, but bonus is None")
            defaults["loop_penalty"] = 0.0
            for name in ALONE if self.two_values else ["loop_penalty"]:
                if getattr(self, name):
                    raise ValueError(f"bonus_alone switches {name} off, so leave one of the two out")
        for name, default in defaults.items():
            given = getattr(self, name)
            setattr(self, name, default if given is None else check_number(name, given, 0))
            if bonus is None and given and name != "loop_penalty":
                raise ValueError(f"{name} is {given}, but bonus is None")
        if (
            (self.action_coef or self.bootstrap_coef)
            and self._driver.is_stored
            and not bonus.defines("forward")
        ):
            raise ValueError(f"{name_of_bonus} has no forward(), so it can only be a reward: use reward_coef")
        if self.action_coef and bonus.state_only:
            raise ValueError(
                f"action_coef must be 0 for {name_of_bonus}: a state-only bonus cannot rank actions"
            )
        check_flag("scale_with_reward", self.scale_with_reward)
        if check_flag("thompson", self.thompson) and not (isinstance(bonus, ApproxRND) and bonus.k):
            raise ValueError('thompson=True needs bonus="approx_rnd", with a finite k')

    def _has_bonus(self) -> bool:
        return self.bonus_type is not None

    def _task_weight(self) -> float:
        return 1.0 if self.scale_with_reward else self.reward_scale.unit

    def _add_optimism(self, scores: np.ndarray, observations: ObservationBatch) -> np.ndarray:
        coef = self.optimism_scale * self.action_coef
        if coef and self.thompson:
            errors = self.bonus.evaluate_errors(observations)
            scores += coef * errors[np.arange(len(errors)), :, self._error_rows]
        elif coef:
            scores += coef * self._driver.values(observations)
        return self._without_loops(scores, observations, self.optimism_scale)

    def _bootstrap_optimism(self, observations: ObservationBatch, rows: np.ndarray) -> np.ndarray | None:
        coef = self.optimism_scale * self.bootstrap_coef
        return coef * self._driver.values(observations.subset(rows)) if coef else None

    def _bonus_rewards(self, indices: np.ndarray) -> np.ndarray | None:
        if not self.reward_coef:
            return None
        buffer, state_only = self.replay_buffer, self.bonus.state_only
        if self._driver.is_stored:
            if buffer.n_unpaid and buffer.has_unpaid(indices):
                self._pay()
            return None if buffer.earned is None else self.reward_coef * buffer.earned.take(indices)
        # Computed now, not when the step was stored, so that old steps lose their novelty.
        observations, rows, _ = self._stored(indices + state_only * buffer.keys.size, indices[:0], plain=True)
        columns = 0 if state_only else buffer.actions.take(indices)
        return self.reward_coef * self._driver.values(observations)[rows, columns]

    def _returns(self, windows: Windows) -> np.ndarray:
        returns, bonuses = super()._returns(windows), self._bonus_rewards(windows.indices.ravel())
        if bonuses is None:
            return returns
        return returns + (bonuses.reshape(windows.indices.shape) * windows.weights).sum(1, keepdims=True)

    def _start_learning(self, observations: ObservationBatch, indices: np.ndarray) -> None:
        super()._start_learning(observations, indices)
        self._note_rewards(indices)
        if self.bonus is not None:
            size = self.n_envs if self._driver.is_stored else CATCH_UP_SIZE
            chunks = np.split(indices, range(size, len(indices), size))
            earned = self._driver.warm_up(self._plain(observations), map(self._new_steps, chunks))
            if self._driver.is_stored:
                self.replay_buffer.earn(indices, np.concatenate(earned))

    def _observe(self, indices: np.ndarray) -> None:
        super()._observe(indices)
        self._note_rewards(indices)
        if self.bonus is None:
            return
        buffer = self.replay_buffer
        if not self._driver.is_stored:
            self._driver.step(self._new_steps(indices))
            return
        buffer.n_unpaid += len(indices)
        if buffer.n_unpaid >= min(self._driver.steps_at_once, buffer.buffer_size) * self.n_envs:
            self._pay()

    def _pay(self) -> None:
        """Store the bonuses that are owed. They wait only until one is replayed, or an episode ends."""
        buffer = self.replay_buffer
        if buffer.n_unpaid and self._driver.is_stored:
            indices = buffer.newest(buffer.n_unpaid)
            buffer.earn(indices, self._driver.step(self._new_steps(indices)))

    def _stop_learning(self) -> None:
        self._pay()  # the episodes' memories are not saved, so a loaded model could not

    def _note_rewards(self, indices: np.ndarray) -> None:
        # VecNormalize has already brought its rewards to the scale that the coefficients suit.
        normaliser = self._vec_normalize_env
        if self.scale_with_reward and not (self.two_values or (normaliser and normaliser.norm_reward)):
            rewards = self.replay_buffer.rewards.take(indices).tolist()
            self.optimism_scale = max(self.optimism_scale, *rewards)

    def _new_steps(self, indices: np.ndarray) -> NewSteps:
        """These transitions, followed by any replayed ones that the bonus asks for."""
        buffer, chosen = self.replay_buffer, indices.tolist()
        if self.bonus.n_replayed:
            chosen += self._draw_for_bonus(self.bonus.n_replayed)
        key_at, size = buffer.plain_keys.item, buffer.keys.size
        return NewSteps(
            self._batch(list(map(key_at, chosen))),
            np.array(list(map(buffer.actions.item, chosen)), np.int64),
            self._batch([key_at(index + size) for index in chosen]),
            buffer.dones.take(indices) > 0,
            self.n_envs,
        )

    def _draw_for_bonus(self, count: int) -> list[int]:
        if self.two_values:  # the shares of replay are the values' own
            stored = self.replay_buffer.n_stored()
            return [int(share * stored) for share in self._rng.random(count).tolist()]
        return self.replay_buffer.draw(count).tolist()

    def _start_episodes(self, envs: np.ndarray) -> None:
        super()._start_episodes(envs)
        if self.bonus is not None:
            self._pay()
            self._driver.forget(envs.tolist())
        if self.thompson:
            self._error_rows[envs] = self._rng.integers(self.bonus.k, size=len(envs))

    def dump_logs(self) -> None:
        buffer, record = self.replay_buffer, self.logger.record
        if self.bonus is not None and self.warmed_up and not self._driver.is_stored:
            record(
                "exploration/bonus",
                self._driver.values(self._plain(self._recent_observations())).mean().item(),
            )
        elif buffer.earned is not None:
            paid = buffer.newest(LOGGED_STEPS + buffer.n_unpaid)[: -buffer.n_unpaid or None]
            record("exploration/bonus", buffer.earned.take(paid).mean().item())
        super().dump_logs()

    def _policy_defaults(self) -> dict[str, Any]:
        if not (self.two_values and self._is_new):  # a file holds its own
            return {}
        adam = {} if "optimizer_class" in self.policy_kwargs else {"optimizer_kwargs": {"eps": 1e-6}}
        return {"smoothed": True, **adam}

    def _saved_settings(self) -> dict[str, Any]:
        options = {} if self.bonus is None else bonus_options(type(self.bonus))
        return {"bonus": self.bonus_type, "bonus_kwargs": options | self.bonus_kwargs}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_driver", "_error_rows"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return [*modules, *([] if self.bonus is None else ["bonus"])], tensors


@dataclass(eq=False, repr=False)
class ApproxRNDDQN(BonusDQN):
    """``BonusDQN`` with approximate RND, used when acting and in the target's max."""

    bonus: Any = "approx_rnd"


@dataclass(eq=False, repr=False)
class RNDDQN(BonusDQN):
    """``BonusDQN`` with random network distillation, used as a reward."""

    bonus: Any = "rnd"
