"""Turning what an earlier release saved into what today's agents hold."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th

from sb3_ext.storage.candidates import add_candidates
from sb3_ext.storage.formats import check_format
from sb3_ext.storage.masks import upgrade_masks

if TYPE_CHECKING:
    from sb3_ext.agents.base import BaseDQN
    from sb3_ext.agents.policies import MlpPolicy

MODEL_FORMAT, BUFFER_FORMAT, PPO_FORMAT, WRAPPER_FORMAT = 9, 4, 2, 2
# What an earlier model holds, and that is now gone, a constant or worked out.
DROPPED = (
    "trace",
    "novelty_gamma",
    "novelty_trace",
    "recent_steps",
    "_decay_due",
    "_next_look",
    "_unsmoothed",
    "average_rewards",
    "revisit_cost",
    "revisit_penalty",
)
N_CANDIDATES_BEFORE_9 = 4
CNN_BONUSES = ("rnd", "noveld", "e3b", "icm")


def upgrade_settings(saved: dict[str, Any]) -> None:
    """Bring a DQN agent's attributes up to date, in place, before anything is built from them."""
    version, is_ensemble = saved["format_version"], saved["family"] == "BootstrappedDQN"
    check_format("this model", version, MODEL_FORMAT)
    if version < 8 and saved.get("policy_defaults", {}).get("recurrent"):
        raise ValueError(
            f"this model has format {version}, which no release wrote, and its memory has no delay line; "
            "open it with the commit that saved it, or train it again"
        )
    if version < 2 and is_ensemble:
        saved.update(bounded=False, loop_penalty=0.0)
    elif version < 2:
        saved["two_values"] = False
    if version < 2 and saved.get("bonus_type") in CNN_BONUSES:
        saved["bonus_kwargs"].setdefault("channels_last", None)  # as its layers were built
    if version < 3 and is_ensemble:
        saved["cut_trace"] = 0.0  # it weighed an uncorrected return, and a corrected one is unstable with it
    if version < 3 and saved.get("two_values"):
        saved["policy_defaults"]["smoothed"] = True  # it starts from the target network, which predict used
    if version < 4 and saved.get("two_values"):
        saved["policy_defaults"]["hurried"] = True
    for name in DROPPED:
        saved.pop(name, None)
    saved["format_version"] = MODEL_FORMAT


def upgrade_parameters(saved: dict[str, Any], data: dict[str, Any], model: "BaseDQN") -> None:
    """Bring state dictionaries up to date, in place, for ``model`` to take.

    :param data: the attributes that were saved with them. It loses those that are now among them
    """
    _add_smoothed_net(saved.get("policy", {}), model.policy)
    upgrade_masks(saved)
    if "policy.optimizer" in saved and "discovery" not in saved:
        _to_format_3(saved, data, model)
    if "discovery" in saved and "evidence" not in saved:
        add_candidates(saved, model)
    for scale in filter(None, map(saved.get, ("reward_scale", "ensemble_scale"))):
        if "max_ratio" not in scale:
            scale.update(max_ratio=10, longest_sum=0)
    _rename(saved, "ladder", "beta_scheduler")
    _rename(saved.get("discovery", {}), "has_dried_up", "has_stalled")
    _rename(saved.get("evidence", {}), "luck", "outlier_size")
    saved.get("beta_scheduler", {}).setdefault("paid", [0.0, 0.0])
    if len(saved.get("evidence", {}).get("gains", ())) == N_CANDIDATES_BEFORE_9:
        saved["evidence"]["gains"].append(0.0)
        saved["evidence"]["squares"].append(0.0)
        saved.get("trials", {}).get("waiting", []).append([])


def _rename(saved: dict[str, Any], old: str, new: str) -> None:
    if old in saved:
        saved[new] = saved.pop(old)


def _to_format_3(saved: dict[str, Any], data: dict[str, Any], model: "BaseDQN") -> None:
    for name in ("reward_scale", "ladder"):
        if name in saved:
            saved[name] = saved[name]["_extra_state"]
    if scale := saved.get("reward_scale"):
        # With these the unit is what it was, so the network's values keep their meaning.
        scale.update(typical=scale.get("ordinary", abs(scale["base"])), smallest=math.inf, least_steps=0)
        scale.update(most_hoped_steps=math.inf, is_searching=True)
    if ladder := saved.get("ladder"):
        ladder.update({name.removeprefix("_"): values for name, values in ladder.pop("arrays").items()})
    grids = saved.get("noise") or {
        name: th.tensor(np.stack(grid)) for name, grid in data.pop("noise_grids", {}).items()
    }
    optimism = float(saved.pop("optimism", {"scale": data.get("optimism_scale", 1.0)})["scale"])
    moved = {"noise": grids, "optimism": {"scale": optimism}, "turns": {"taken": data.get("turns_taken", 0)}}
    for name in ("noise_grids", "optimism_scale", "turns_taken"):
        data.pop(name, None)
    own = model.get_parameters()
    saved.update({name: own[name] for name in ("input_ranges", "discovery", "masks")})
    saved["averaging"] = own["averaging"] | {"is_at_rest": False, "n_updates": data.get("_n_updates", 0)}
    saved.update({name: state for name, state in moved.items() if name in own})


def _add_smoothed_net(saved: dict[str, Any], policy: "MlpPolicy") -> None:
    if policy.smoothed and not any(name.startswith("smoothed_net.") for name in saved):
        greedy = "q_net_target." if policy.two_values else "q_net."
        own = [name.removeprefix(greedy) for name in saved if name.startswith(greedy)]
        saved.update({f"smoothed_net.{name}": saved[greedy + name] for name in own})


def upgrade_buffer(saved: dict[str, Any], id_of: Callable[[bytes], int]) -> None:
    """Bring a ``TransitionBuffer``'s attributes up to date, in place. Formats 1 and 2 held arrays of keys."""
    check_format("this replay buffer", saved["format_version"], BUFFER_FORMAT)
    version, saved["format_version"] = saved["format_version"], BUFFER_FORMAT
    if version >= 3:
        return
    size, end = saved["buffer_size"] * saved["n_envs"], saved["pos"] * saved["n_envs"]
    stored = size if saved["full"] else end
    names = (
        "keys",
        "next_keys",
        "actions",
        "rewards",
        "dones",
        "timeouts",
        "continues",
        "masks",
        "noise",
        "earned",
    )
    held = {name: column for name in names if (column := saved.pop(name, None)) is not None}
    columns = {name: column.reshape(size, *column.shape[2:])[:stored] for name, column in held.items()}
    ids = {key: id_of(key) for key in {*columns["keys"], *columns["next_keys"]}}
    for old, new in (("keys", "observations"), ("next_keys", "next_observations")):
        columns[new] = np.array([ids[key] for key in columns.pop(old)], np.int64)
    if n_unpaid := saved.pop("n_unpaid", 0):
        columns.setdefault("earned", np.zeros(stored, np.float32))[np.arange(end - n_unpaid, end) % size] = (
            np.nan
        )
    for name in ("n_steps", "gamma", "recent_fraction", "recent_steps", "distinct_fraction"):
        saved.pop(name, None)
    keys = {own: key for key, own in ids.items()}
    saved.update(columns=columns, keys=keys, action_levels=3)


def upgrade_ppo(saved: dict[str, Any]) -> None:
    """Bring a ``BonusPPO``'s attributes up to date, in place."""
    check_format("this model", saved["format_version"], PPO_FORMAT)
    if saved["format_version"] < 2:
        saved["centre_bonus"] = False  # its critic has learnt the bonus as it was
    saved["format_version"] = PPO_FORMAT


def upgrade_wrapper(saved: dict[str, Any], source: object) -> None:
    """Bring a saved ``IntrinsicRewardWrapper``'s data up to date, in place."""
    check_format(source, saved["format_version"], WRAPPER_FORMAT)
    if saved["format_version"] < 2:
        settings = saved["settings"]
        settings["centre_bonus"] = False  # the agent beside it has learnt the bonus as it was
        if settings["bonus"] == "rnd":
            settings["bonus_kwargs"].setdefault("channels_last", None)  # as its layers were built
