"""DQN with an exploration bonus."""

from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import GymEnv
from torch import nn

from gym_hardexplore.checks import check_arguments, check_choice, check_flag, check_number
from sb3_ext.agents.defaults import (
    NO_BONUS,
    NOVELTY_DEFAULTS,
    PAIR_BONUS,
    STATE_BONUS,
    TWO_VALUE_APPROX_RND,
    TWO_VALUE_DEFAULTS,
    TWO_VALUE_PAIR_BONUS,
    TWO_VALUE_STATE_BONUS,
    defaults_for,
)
from sb3_ext.agents.extractors import SmallImageExtractor
from sb3_ext.agents.loops import EpisodeCounts
from sb3_ext.agents.policies import MlpPolicy
from sb3_ext.agents.two_values import TwoValueCore
from sb3_ext.bonuses.approx_rnd import ApproxRND
from sb3_ext.bonuses.base import Bonus, checked_values, default_arguments
from sb3_ext.bonuses.count import CountBonus
from sb3_ext.bonuses.rnd import RND
from sb3_ext.buffers import Windows
from sb3_ext.images import has_channels_last
from sb3_ext.observations import ObservationBatch

BONUSES: dict[str, type[Bonus]] = {"approx_rnd": ApproxRND, "rnd": RND, "count": CountBonus}

# The bonus catches up on the warm-up's transitions this many at a time.
CATCH_UP_SIZE = 8


class BonusDQN(TwoValueCore):
    """DQN with a bonus b, used in up to three places. With two values, Q below is Q_novel.

    It also takes the arguments of ``TwoValueCore``, and those of ``BaseDQN``, whose defaults with two
    values are ``TWO_VALUE_DEFAULTS``.

    :param bonus: ``"approx_rnd"``, ``"rnd"``, ``"count"``, a ``Bonus`` subclass, or None for plain DQN
    :param bonus_kwargs: passed to the bonus
    :param action_coef: act on Q(s, a) + action_coef b(s, a). None is 1 (3 with one value), or 0 for a
        state-only bonus
    :param bootstrap_coef: the target's max is over Q(s', a') + bootstrap_coef b(s', a'). None as above
    :param reward_coef: learn from r + reward_coef b. None is 0, or 0.1 for a state-only bonus
    :param two_values: None is True if there is a bonus
    :param loop_penalty: when acting, taken off for each time that this very observation and action have
        occurred in this episode. None is 0.2; 0 with no bonus, and 0.1 for a state-only one with one value
    :param scale_with_reward: weigh exploration against the largest reward seen, not against a reward of 1.
        With one value, it multiplies ``action_coef``, ``bootstrap_coef`` and ``loop_penalty`` if above 1
    :param thompson: act on one of approximate RND's k signed errors for a whole episode, not on b
    """

    FAMILY = "BonusDQN"

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        bonus: str | type[Bonus] | None = None,
        bonus_kwargs: dict[str, Any] | None = None,
        action_coef: float | None = None,
        bootstrap_coef: float | None = None,
        reward_coef: float | None = None,
        *,
        two_values: bool | None = None,
        loop_penalty: float | None = None,
        scale_with_reward: bool = True,
        thompson: bool = False,
        **kwargs: Any,
    ) -> None:
        self.bonus_type, self.bonus_kwargs = bonus, dict(bonus_kwargs or {})
        self.action_coef: Any = action_coef
        self.bootstrap_coef: Any = bootstrap_coef
        self.reward_coef: Any = reward_coef
        self.loop_penalty: Any = loop_penalty
        self.scale_with_reward, self.thompson = scale_with_reward, thompson
        self.optimism_scale = 1.0
        two_values = bonus is not None if two_values is None else two_values
        if two_values:
            env = None if env is None else maybe_make_env(env, kwargs.get("verbose", 0))
            is_loading = not kwargs.get("_init_setup_model", True)  # an older file must not gain a default
            by_size = {} if env is None or is_loading else defaults_for(env.observation_space)
            kwargs = TWO_VALUE_DEFAULTS | ({} if bonus is None else NOVELTY_DEFAULTS) | by_size | kwargs
        super().__init__(policy, env, two_values=two_values, **kwargs)

    @classmethod
    def load(cls, *args: Any, **kwargs: Any) -> Self:
        if "bonus" in kwargs:
            raise ValueError("load() cannot change the bonus; to switch it off, set its coefficients to 0")
        if "two_values" in kwargs:
            raise ValueError("load() cannot change two_values: the networks differ")
        return super().load(*args, **kwargs)

    def get_parameters(self) -> dict[str, dict]:
        scale = th.tensor(self.optimism_scale, dtype=th.float64)
        return super().get_parameters() | ({} if self.two_values else {"optimism": {"scale": scale}})

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: Any = "auto") -> None:
        if isinstance(load_path_or_dict, dict):
            parameters, scale = dict(load_path_or_dict), self.optimism_scale
        else:
            data, parameters, _ = load_from_zip_file(load_path_or_dict, device=device)
            scale = (data or {}).get("optimism_scale", 1.0)
        own: Any = parameters.pop("optimism", {"scale": scale})
        super().set_parameters(parameters, exact_match, device)
        self.optimism_scale = float(own["scale"])

    def bonus_values(self, observation: Any) -> np.ndarray:
        """b for one observation or a batch, as ``predict`` takes them: (..., actions), or (..., 1).

        Under ``VecNormalize``, give a count bonus the original observation: that is what it counts.
        """
        if self.bonus is None:
            raise ValueError("this agent has no bonus")
        return self._inspect(self.bonus, observation)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.bonus: Any = self._make_bonus()
        self._resolve_coefficients()
        self._episode_counts = [EpisodeCounts(int(self.action_space.n)) for _ in range(self.n_envs)]
        self._error_rows = np.zeros(self.n_envs, np.int64)

    def _make_bonus(self) -> Bonus | None:
        kind = self.bonus_type
        if kind is None:
            if self.bonus_kwargs:
                raise ValueError("bonus_kwargs were given, but bonus is None")
            return None
        if isinstance(kind, str):
            kind = BONUSES[check_choice("bonus", kind, BONUSES)]
            check_arguments("bonus_kwargs", self.bonus_kwargs, kind)
        elif not (isinstance(kind, type) and issubclass(kind, Bonus)):
            raise ValueError(
                f"bonus must be a name, None, or a subclass (not an instance) of Bonus, got {kind!r}"
            )
        # A bonus that never follows the network gets a plain one, whose gradients are cheap and not zero.
        is_frozen = kind is ApproxRND and self.bonus_kwargs.get("features", "frozen") == "frozen"
        source = self.q_net
        if self.two_values:
            source = self.policy.make_feature_net() if is_frozen else self.policy.novelty_net
        extractor = source.features_extractor
        if type(extractor) is FlattenExtractor:
            extractor = extractor.flatten  # a bonus can recognise torch's own layer
        network = nn.Sequential(source.scaler, extractor, *source.q_net)
        if kind in BONUSES.values():
            self.bonus_kwargs = (
                default_arguments(kind) | self._suited_arguments(kind, network) | self.bonus_kwargs
            )
        example = self._batch([bytes(self.replay_buffer.codec.dense_bytes)]).unnormalised().inputs
        bonus = kind.for_agent(
            self.observation_space, self.action_space, network, example, **self.bonus_kwargs
        )
        return bonus.to(self.device)

    def _suited_arguments(self, kind: type[Bonus], network: nn.Sequential) -> dict[str, Any]:
        """Those in which a shipped bonus follows the agent."""
        if kind is ApproxRND and self.two_values:
            return TWO_VALUE_APPROX_RND
        if kind is not RND or not isinstance(self.observation_space, spaces.Box):
            return {}
        suited = {"convolutional": any(isinstance(layer, nn.Conv2d) for layer in network.modules())}
        given, extractor = self.bonus_kwargs, network[1]
        if isinstance(extractor, SmallImageExtractor):
            suited["channels_last"] = extractor.cnn.channels_last
        elif self._is_new and given.get("convolutional") and "channels_last" not in given:
            suited["channels_last"] = has_channels_last(self.observation_space, "bonus_kwargs")
        return suited

    def _resolve_coefficients(self) -> None:
        bonus = self.bonus
        kinds = (
            (TWO_VALUE_PAIR_BONUS, TWO_VALUE_STATE_BONUS) if self.two_values else (PAIR_BONUS, STATE_BONUS)
        )
        defaults = NO_BONUS if bonus is None else kinds[bool(bonus.state_only)]
        for name, default in defaults.items():
            given = getattr(self, name)
            setattr(self, name, default if given is None else check_number(name, given, 0))
            if bonus is None and given and name != "loop_penalty":
                raise ValueError(f"{name} is {given}, but bonus is None")
        if self.action_coef and bonus.state_only:
            raise ValueError(
                f"action_coef must be 0 for {type(bonus).__name__}: a state-only bonus cannot rank actions"
            )
        check_flag("scale_with_reward", self.scale_with_reward)
        if check_flag("thompson", self.thompson) and not (isinstance(bonus, ApproxRND) and bonus.k):
            raise ValueError('thompson=True needs bonus="approx_rnd", with a finite k')

    def _bonus_of(self, observations: ObservationBatch) -> np.ndarray:
        return checked_values(self.bonus, observations, self.action_space)

    def _has_bonus(self) -> bool:
        return self.bonus_type is not None

    def _task_weight(self) -> float:
        return 1.0 if self.scale_with_reward else self.reward_scale.unit

    def _add_optimism(self, scores: np.ndarray, observations: ObservationBatch) -> np.ndarray:
        coef, penalty = self.optimism_scale * self.action_coef, self.optimism_scale * self.loop_penalty
        if coef and self.thompson:
            errors = self.bonus.evaluate_errors(observations)
            scores += coef * errors[np.arange(len(errors)), :, self._error_rows]
        elif coef:
            scores += coef * self._bonus_of(observations)
        if penalty:
            for row, counts, key in zip(scores, self._episode_counts, observations.keys, strict=True):
                row -= penalty * counts[key]
        return scores

    def _bootstrap_optimism(self, observations: ObservationBatch, rows: np.ndarray) -> np.ndarray | None:
        coef = self.optimism_scale * self.bootstrap_coef
        return coef * self._bonus_of(observations.subset(rows)) if coef else None

    def _bonus_rewards(self, indices: np.ndarray) -> np.ndarray | None:
        if not self.reward_coef:
            return None
        # Computed now, not when the step was stored, so that old steps lose their novelty.
        buffer, state_only = self.replay_buffer, self.bonus.state_only
        observations, rows, _ = self._stored(indices + state_only * buffer.keys.size, indices[:0])
        columns = 0 if state_only else buffer.actions.take(indices)
        return self.reward_coef * self._bonus_of(observations)[rows, columns]

    def _returns(self, windows: Windows) -> np.ndarray:
        returns, bonuses = super()._returns(windows), self._bonus_rewards(windows.indices.ravel())
        if bonuses is None:
            return returns
        return returns + (bonuses.reshape(windows.indices.shape) * windows.weights).sum(1, keepdims=True)

    def _start_learning(self, observations: ObservationBatch, indices: np.ndarray) -> None:
        super()._start_learning(observations, indices)
        self._note_rewards(indices)
        if self.bonus is not None:
            self.bonus.start(observations.inputs)
            for start in range(0, len(indices), CATCH_UP_SIZE):
                self._train_bonus(indices[start : start + CATCH_UP_SIZE])

    def _observe(self, indices: np.ndarray) -> None:
        super()._observe(indices)
        self._note_rewards(indices)
        if self.loop_penalty:
            buffer = self.replay_buffer
            for counts, index in zip(self._episode_counts, indices.tolist(), strict=True):
                counts.add(buffer.keys.item(index), buffer.actions.item(index))
        if self.bonus is not None:
            self._train_bonus(indices)

    def _note_rewards(self, indices: np.ndarray) -> None:
        # VecNormalize has already brought its rewards to the scale that the coefficients suit.
        normaliser = self._vec_normalize_env
        if self.scale_with_reward and not (self.two_values or (normaliser and normaliser.norm_reward)):
            rewards = self.replay_buffer.rewards.take(indices).tolist()
            self.optimism_scale = max(self.optimism_scale, *rewards)

    def _train_bonus(self, indices: np.ndarray) -> None:
        buffer, chosen = self.replay_buffer, indices.tolist()
        if self.bonus.n_replayed:
            chosen += self._draw_for_bonus(self.bonus.n_replayed)
        self.bonus.learn(
            self._batch(list(map(buffer.keys.item, chosen))),
            np.array(list(map(buffer.actions.item, chosen)), np.int64),
            self._batch(list(map(buffer.next_keys.item, chosen))),
        )

    def _draw_for_bonus(self, count: int) -> list[int]:
        if self.two_values:  # the shares of replay are the values' own
            stored = self.replay_buffer.n_stored()
            return [int(share * stored) for share in self._rng.random(count).tolist()]
        return self.replay_buffer.draw(count).tolist()

    def _start_episodes(self, envs: np.ndarray) -> None:
        super()._start_episodes(envs)
        for env in envs:
            self._episode_counts[env].clear()
        if self.thompson:
            self._error_rows[envs] = self._rng.integers(self.bonus.k, size=len(envs))

    def dump_logs(self) -> None:
        if self.bonus is not None and self.warmed_up:
            self.logger.record("exploration/bonus", self._bonus_of(self._recent_observations()).mean().item())
        super().dump_logs()

    def _policy_defaults(self) -> dict[str, Any]:
        is_adam = self.two_values and "optimizer_class" not in self.policy_kwargs
        return {"optimizer_kwargs": {"eps": 1e-6}} if is_adam else {}

    def _saved_settings(self) -> dict[str, Any]:
        return {"bonus": self.bonus_type}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_episode_counts", "_error_rows"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        modules, tensors = super()._get_torch_save_params()
        return [*modules, *([] if self.bonus is None else ["bonus"])], tensors


class ApproxRNDDQN(BonusDQN):
    """``BonusDQN`` with approximate RND, used when acting and in the target's max."""

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        bonus: str | type[Bonus] | None = "approx_rnd",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, bonus, *args, **kwargs)


class RNDDQN(BonusDQN):
    """``BonusDQN`` with random network distillation, used as a reward."""

    def __init__(
        self,
        policy: str | type[MlpPolicy],
        env: GymEnv | str | None,
        bonus: str | type[Bonus] | None = "rnd",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(policy, env, bonus, *args, **kwargs)
