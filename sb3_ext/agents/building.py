"""Making an agent's config, buffer, policy and loop, for a new model or a loaded one."""

import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from gym_hardexplore.checks import argument_names, check_arguments
from sb3_ext.acting.masks import Masks
from sb3_ext.agents.config import SETTINGS, TASK, WITH_MEMORY, Config
from sb3_ext.agents.loop import Loop
from sb3_ext.agents.policies import MlpPolicy
from sb3_ext.agents.registry import merged
from sb3_ext.agents.stock_policies import STOCK_POLICIES
from sb3_ext.compiled.hashing import Random
from sb3_ext.networks.extractor_arguments import (
    after_transposing,
    extractor_defaults,
    grid_arguments,
    suits_grid_extractor,
)
from sb3_ext.networks.extractors import DictExtractor, GridExtractor, SmallImageExtractor, is_shipped
from sb3_ext.observations.batches import Reader
from sb3_ext.observations.codec import ObservationCodec
from sb3_ext.observations.inputs import CPU
from sb3_ext.observations.spaces import has_large_images, parts_of
from sb3_ext.replay.buffer import TransitionBuffer
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.hindsight import GoalBuffer

if TYPE_CHECKING:
    from sb3_ext.agents.base import BaseDQN

IMAGE_BUFFER_BYTES = 2 * 10**9
# Nearby continuous actions differ so little in value that Q must fit more closely to tell them apart.
FINE_UPDATES = 4
# Whoever gives one of these means it as Stable-Baselines3 does, beside its default for the other.
PARTNERS = {"target_update_interval": {"tau": 1.0}, "exploration_initial_eps": {"exploration_fraction": 0.1}}
BUFFER_SETTINGS = ("action_levels", "n_members", "mask_prob", "reward_noise")
POLICY_SETTINGS = ("action_levels", "memory", "n_members", "prior_scale", "input_scale")


def make_config(model: "BaseDQN", names: list[str], defaults: dict[str, Any]) -> Config:
    """From what ``model`` was given or loaded with. It is left with all of ``names`` as attributes."""
    held = {name: vars(model).pop(name) for name in SETTINGS if name in vars(model)}
    given = {name: held[name] for name in names if name in held}
    defaults = WITH_MEMORY | defaults if given.get("memory") is True else defaults
    size = _buffer_size(model.observation_space, defaults.get("buffer_size", Config.buffer_size))
    is_fine = isinstance(model.action_space, spaces.Box) and (defaults | given).get("action_levels") is None
    n_updates = model.n_envs * (FINE_UPDATES if is_fine else 1)
    by_spaces: dict[str, Any] = {"gradient_steps": n_updates, "buffer_size": size}
    if not is_shipped(model.policy_kwargs.get("features_extractor_class", _default_extractor(model))):
        by_spaces["input_scale"] = None
    config = Config(**defaults | by_spaces | implied_by(given) | given)
    vars(model).update({name: getattr(config, name) for name in names})
    return config


def implied_by(names: Iterable[str]) -> dict[str, Any]:
    return {other: value for name in names for other, value in PARTNERS.get(name, {}).items()}


def _default_extractor(model: "BaseDQN") -> type:
    return model.policy_class.default_extractor(model.observation_space)


def _buffer_size(space: spaces.Space, most: int) -> int:
    if any(len(part.shape or ()) >= 3 for part in parts_of(space).values()):
        return min(most, IMAGE_BUFFER_BYTES // ObservationCodec(space).dense_bytes)
    return most


def policy_defaults(model: "BaseDQN", own: dict[str, Any]) -> dict[str, Any]:
    """The ``policy_kwargs`` in which an agent differs from SB3, given its recipe's ``own``."""
    space, given = model.observation_space, model.policy_kwargs
    own = own | {"recurrent": True} if vars(model).get("memory") else own
    if TASK in model._readers() and not isinstance(model.action_space, spaces.Discrete):
        own = own | {"coupled": True}
    if "optimizer_class" in given:
        own = {name: value for name, value in own.items() if name != "optimizer_kwargs"}
    kind, told = given.get("features_extractor_class"), given.get("features_extractor_kwargs") or {}
    is_default = kind is None and model.policy_class.SHARES_WEIGHTS and TASK in model._readers()
    if (kind is GridExtractor or (is_default and suits_grid_extractor(space, told))) and "grids" not in told:
        grids = grid_arguments(space, given, model._transposed)
        return own | {"features_extractor_class": GridExtractor, "features_extractor_kwargs": grids}
    kind = kind or _default_extractor(model)
    if is_shipped(kind) and not told.keys() <= {*argument_names(kind)}:
        is_for_grid = is_default and suits_grid_extractor(space, {})
        check_arguments("features_extractor_kwargs", told, GridExtractor if is_for_grid else kind)
    defaults = extractor_defaults(kind, space, given)
    return own | ({"features_extractor_kwargs": defaults} if defaults else {})


def policy_corrections(model: "BaseDQN") -> dict[str, Any]:
    """What must replace the user's ``policy_kwargs``, which are about the unwrapped observations."""
    told = model.policy_kwargs.get("features_extractor_kwargs") or {}
    kind = (model.policy_defaults | model.policy_kwargs).get(
        "features_extractor_class", _default_extractor(model)
    )
    if kind not in (SmallImageExtractor, DictExtractor) or told.get("channels_last") is None:
        return {}
    return {
        "features_extractor_kwargs": {
            "channels_last": after_transposing(told["channels_last"], model._transposed)
        }
    }


def check_classes(model: "BaseDQN") -> None:
    if model.policy_class in STOCK_POLICIES:
        raise ValueError("this file holds a stock DQN; load it with stable_baselines3.DQN.load")
    if model.family != model.FAMILY:
        raise ValueError(f"this file holds a {model.family}; load it with {model.family}.load")
    buffer_class = _buffer_class(model)
    classes = (
        ("policy", model.policy_class, MlpPolicy),
        ("replay_buffer_class", buffer_class, TransitionBuffer),
    )
    for name, given, parent in classes:
        if not (isinstance(given, type) and issubclass(given, parent)):
            raise ValueError(
                f"{name} must be a subclass of {parent.__module__}.{parent.__name__}, got {given!r}"
            )
    check_arguments("policy_kwargs", model.policy_kwargs, model.policy_class)
    check_arguments("replay_buffer_kwargs", model.replay_buffer_kwargs, buffer_class)
    owned = {*BUFFER_SETTINGS, *POLICY_SETTINGS, "two_values", "novelty", "is_at_rest"}
    if misplaced := owned & {*model.policy_kwargs, *model.replay_buffer_kwargs}:
        raise ValueError(f"give {min(misplaced)} to the agent itself, not to its policy or buffer")


def _buffer_class(model: "BaseDQN") -> Any:
    return GoalBuffer if model.replay_buffer_class is HerReplayBuffer else model.replay_buffer_class


def build_policy_and_buffer(
    model: "BaseDQN", config: Config, networks: dict[str, Any], picks_device: bool
) -> None:
    """:param networks: the policy's arguments that say which networks it holds"""
    # The user's own dictionaries are what gets saved, and compared on loading.
    given = model.policy_kwargs, model.replay_buffer_kwargs, model.replay_buffer_class
    model.replay_buffer_class = _buffer_class(model)
    for_policy = {name: getattr(config, name) for name in POLICY_SETTINGS} | {"is_at_rest": True}
    model.policy_kwargs = for_policy | networks | merged(model.policy_defaults, model.policy_kwargs)
    model.policy_kwargs = merged(model.policy_kwargs, vars(model).get("policy_corrections", {}))
    model.replay_buffer_kwargs = {name: getattr(config, name) for name in BUFFER_SETTINGS} | given[1]
    device, model.device = model.device, CPU if picks_device else model.device
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`n_steps=.*is ignored")  # the values read it, and not the buffer
        # DQN's own set-up would warn that parallel envs outnumber the short target interval.
        OffPolicyAlgorithm._setup_model(model)
    model.policy_kwargs, model.replay_buffer_kwargs, model.replay_buffer_class = given
    suits_cpu = model.policy.is_compiled and not has_large_images(model.observation_space)
    if not suits_cpu and device != model.device:
        model.device = model.replay_buffer.device = device
        model.policy.to(device)
        model.set_random_seed(model.seed)  # which also makes cuDNN deterministic


def build_loop(
    model: "BaseDQN", random: Random, assemble: Callable[[Loop], dict[str, Any]]
) -> tuple[Loop, dict[str, Any]]:
    """The loop, and by name those of its parts that a file keeps. ``assemble`` adds the recipe's own."""
    buffer = model.replay_buffer
    reader = Reader(buffer.codec, model.device, model.get_vec_normalize_env(), model.policy.normalize_images)
    experience = Experience(buffer, reader, random, model.config, interrupts=TASK in model._readers())
    loop = Loop(experience, model.policy)
    kept = {"input_ranges": loop.input_ranges, "discovery": loop.discovery, "noise": loop.experience}
    kept |= {"masks": Masks(buffer.layout, reader, model.env), **assemble(loop), "averaging": loop.averaging}
    kept["tally"] = loop.tally
    return loop, kept | {"evidence": loop.evidence} | ({"trials": loop.trials} if loop.trials else {})
