"""Turning the action masks that format 3 saved into today's."""

from typing import Any


def upgrade_masks(saved: dict[str, Any]) -> None:
    """Bring the ``masks`` among a DQN agent's state dictionaries up to date, in place."""
    state = saved.get("masks")
    if state is not None and "present" not in state:
        # It merged an observation's masks without noting whether they differed, so predict has to warn.
        had_none = not len(state["observations"])
        state.update(
            present=state["legal"][:0], is_sound=had_none, is_in_observation=had_none, is_normalised=False
        )
