"""Turning what an earlier release saved into what today's agents hold."""

import math
from typing import Any

from sb3_ext.storage.formats import check_format

MODEL_FORMAT, PPO_FORMAT, WRAPPER_FORMAT = 3, 2, 2


def upgrade_settings(saved: dict[str, Any]) -> None:
    """Bring a DQN agent's attributes up to date, in place, before anything is built from them."""
    version, is_ensemble = saved["format_version"], saved["family"] == "BootstrappedDQN"
    check_format("this model", version, MODEL_FORMAT)
    if version < 2 and is_ensemble:
        saved.update(bounded=False, loop_penalty=0.0, average_rewards=False)
    elif version < 2:
        saved["two_values"] = False
    if version < 3 and is_ensemble:
        saved["cut_trace"] = 0.0  # it weighed an uncorrected return, and a corrected one is unstable with it
    elif version < 3 and (saved.get("bonus_alone") or saved.get("bonus_type") is None):
        saved["forced_tries"] = 0.0
    elif version < 3:
        saved["forced_tries"] = 3.0
    saved["format_version"] = MODEL_FORMAT


def upgrade_parameters(saved: dict[str, Any], fresh: dict[str, Any]) -> None:
    """Add to a whole model's state dictionaries, in place, what formats 1 and 2 did not keep.

    :param fresh: the state of a new model's trackers, by their names
    """
    if "policy.optimizer" not in saved or "input_ranges" in saved:
        return
    saved.update(fresh)
    if "reward_scale" in saved:
        # With these the unit is what it was, so the network's values keep their meaning.
        state = saved["reward_scale"]["_extra_state"]
        state.update(typical=abs(state["base"]), smallest=math.inf, least_steps=0)
        state.update(most_hoped_steps=math.inf, is_searching=True)


def upgrade_policy(saved: dict[str, Any], policy: Any) -> None:
    """Add to saved weights, in place, the averaged copy that ``policy`` has and formats 1 and 2 may lack."""
    if policy.smoothed and not any(name.startswith("smoothed_net.") for name in saved):
        greedy = "q_net_target." if policy.two_values else "q_net."
        own = [name.removeprefix(greedy) for name in saved if name.startswith(greedy)]
        saved.update({f"smoothed_net.{name}": saved[greedy + name] for name in own})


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
