"""Giving a DQN agent of format 3 or earlier what format 4 added, so that it acts as it did."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch as th
from gymnasium.spaces import flatdim
from stable_baselines3.common.torch_layers import FlattenExtractor

if TYPE_CHECKING:
    from sb3_ext.agents.base import BaseDQN
    from sb3_ext.agents.policies import MlpPolicy

# Format 3's predict took this times its trust off a repeated action, but never less than the second.
REPEAT_PENALTY, LEAST_REPEAT_PENALTY = 0.05, 0.005
AVOIDING_REPEATS = 2  # the plain estimate with that penalty, among the candidates
ORDINARY_STEPS, MAX_SHORT_OBSERVATION = 25, 16


def earlier_defaults(saved: dict[str, Any], defaults: dict[str, Any], is_dict: bool) -> dict[str, Any]:
    """The ``policy_defaults`` that build the policy in ``saved``, in place of a new model's.

    An earlier ensemble had no plain network beside it, a memory was fixed, no grid had landmarks, and a
    bonus saw large pictures through two convolutions.
    """
    names, kind = saved.get("policy", {}), defaults.get("features_extractor_class")
    dropped = ["recurrent"] * ("memory_layout.projection" in names)
    dropped += ["coarse"] * ("gradients.network.1.cnn.2.weight" in saved.get("bonus", ()))
    lacks_landmarks = (
        getattr(kind, "__name__", "") == "GridExtractor"
        and defaults["features_extractor_kwargs"]["grids"]
        and not _has(names, ".convolutions.")
    )
    if "q_net.q_net.0.weight" in names and lacks_landmarks:
        dropped += ["features_extractor_class", "features_extractor_kwargs"]
    is_flat = "features_extractor_class" in dropped and not (is_dict or _has(names, ".features_extractor."))
    if "ensemble_kwargs" in defaults and names and not _has(names, "ensemble_net."):
        defaults = defaults["ensemble_kwargs"] | {"layer_norm": True, "smoothed": True}
    kept = {name: value for name, value in defaults.items() if name not in dropped}
    return kept | ({"features_extractor_class": FlattenExtractor} if is_flat else {})


def _has(names: Iterable[str], part: str) -> bool:
    return any(part in name for name in names)


def upgrade_policy(saved: dict[str, Any], policy: "MlpPolicy") -> None:
    """A policy's state dictionary, in place."""
    if saved.pop("memory_layout.is_blank", False):  # its weights were trained on zeros
        for name in [n for n in saved if n.endswith("q_net.0.weight") and not n.startswith("novelty_net.")]:
            saved[name] = _without_memory(saved[name], policy)
    if policy.q_net.hurried is None:
        return
    last = f"q_net.{len(policy.q_net.q_net) - 1}"
    for network in ("q_net", "q_net_target", "smoothed_net"):
        for part in ("weight", "bias"):
            if (plain := saved.get(f"{network}.{last}.{part}")) is not None:
                saved.setdefault(f"{network}.hurried.{part}", plain)
                saved.setdefault(f"{network}.hurried.is_chosen", th.tensor(False))


def add_candidates(saved: dict[str, Any], model: "BaseDQN") -> None:
    """A model's other state dictionaries, in place. The hurried estimate starts as the plain one."""
    own, policy, averaging = model.get_parameters(), model.policy, saved["averaging"]
    saved.update({name: own[name] for name in ("evidence", "trials", "tally") if name in own})
    saved.pop("memories", None)
    saved["discovery"] = {"n_episodes": 0, "n_single_steps": 0} | saved["discovery"]
    latest = averaging["latest"] = list(averaging["latest"])
    if latest and saved["policy"].get("memory_layout.is_blank", False):
        first = len(list(policy.q_net.features_extractor.parameters()))
        latest[first] = _without_memory(latest[first], policy)
    if policy.q_net.hurried is not None:
        count = len(policy.q_net.trained_parameters()) - 2
        order = [*range(count - 1), count - 2, count - 1, count - 1]
        latest[:count] = [latest[i].clone() for i in order if latest]
        _reorder(saved["policy.optimizer"], order)
    if scale := saved.get("reward_scale"):
        going, ending = scale["extremes"]
        scale["stakes"] = max(map(abs, [0.0, *going, *ending])), 0.0
        is_long = flatdim(model.observation_space) > MAX_SHORT_OBSERVATION
        if model.family == "BootstrappedDQN" and is_long and not saved["discovery"].get("has_repeats"):
            model.advantage_coef = model.config.advantage_coef / 2  # as it was in force
        if not scale.pop("is_searching", True):  # these keep the unit that it had settled on
            least = max(
                scale["smallest"], scale["least_steps"] * (max([scale["base"], *going]) - scale["base"])
            )
            scale.update(typical=least / ORDINARY_STEPS, most_hoped_steps=0.0)
        if saved["discovery"].get("has_partial_view") and all(reward <= scale["base"] for reward in going):
            saved["evidence"]["assumed"] = AVOIDING_REPEATS
            model.repeat_penalty = max(REPEAT_PENALTY * saved["discovery"]["trust"], LEAST_REPEAT_PENALTY)


def _without_memory(weight: th.Tensor, policy: "MlpPolicy") -> th.Tensor:
    weight, size = weight.clone(), policy.memory_layout.size
    weight.narrow(0 if hasattr(policy.q_net.q_net[0], "HAS_SPARSE_GRADIENT") else -1, -size, size).zero_()
    return weight


def _reorder(optimizer: dict[str, Any], order: list[int]) -> None:
    """Parameter i takes the state that parameter ``order[i]`` had."""
    (group, *others), states = optimizer["param_groups"], optimizer["state"]
    if not others:
        group["params"] = list(range(len(order)))
        copies = {new: states[old].items() for new, old in enumerate(order) if old in states}
        optimizer["state"] = {
            new: {name: th.as_tensor(t).clone() for name, t in own} for new, own in copies.items()
        }
