"""An agent's ``diagnostics()`` as the few plain lines that end ``train``."""

from typing import Any

GUIDE = 'See "My run isn\'t learning", in docs/how-to/not-learning.md.'


def closing_lines(report: dict[str, Any]) -> list[str]:
    """What was found, and then any warnings."""
    facts = {
        "Rewards": _rewards(report["rewards"], report["steps"]),
        "States": _states(report["states"]),
        "Policy": report["policy"] and _policy(report["policy"]),
        "Networks": _networks(report["networks"]),
    }
    lines = [f"{name}: {text}." for name, text in facts.items() if text]
    warnings = [f"Warning: {text}" for text in report["warnings"].values()]
    return [*lines, *warnings, GUIDE] if warnings else lines


def _rewards(rewards: dict[str, Any] | None, steps: int) -> str:
    if rewards is None:
        return "unknown"
    found, largest, most = rewards["found"], rewards["largest"], rewards["most"]
    n_counted = rewards["steps_counted"]
    counted = f"in {n_counted:,} steps" if n_counted >= steps else f"in the {n_counted:,} steps counted"
    if rewards["is_flat"]:
        return f"none found {counted}"
    if not found["count"]:
        return f"none above 0 {counted} (the largest was {most:.4g}), so any goal may still be unreached"
    what = "found" if most > 0 else "found (as endings that stop the costs)"
    text = f"{found['count']:,} {what} {counted}, {_when(found)}"
    if most > 0 and largest != found:
        text += f"; {largest['count']:,} of the largest, {most:.4g}, {_when(largest)}"
    return text


def _when(sightings: dict[str, int]) -> str:
    first, last = sightings["first_step"], sightings["last_step"]
    return f"at step {first:,}" if first == last else f"from step {first:,} to {last:,}"


def _states(states: dict[str, int] | None) -> str:
    if states is None:
        return "unknown"
    stored = f"{states['distinct']:,} in replay"
    if states["new_lately"]:
        return f"{stored}, of which {states['new_lately']:,} new in the last {states['steps_lately']:,} steps"
    return f"{stored}, and none new in the last {states['steps_since_new']:,} steps"


def _policy(policy: dict[str, Any]) -> str:
    chosen, stateless, rounds = policy["with_state"], policy["without_state"], policy["rounds"]
    if not rounds:
        return f"{chosen['name']}, since no round of trials has finished"
    trials = f"{rounds:,} {'round' if rounds == 1 else 'rounds'} of trials"
    if not chosen["gain"]:
        return f"{chosen['name']}, since no other proved better in {trials}"
    gain = f"{chosen['gain']:.2g} (standard error {chosen['standard_error']:.2g})"
    text = f"{chosen['name']}, which beat plain by {gain} in {trials}"
    return text if stateless == chosen else f"{text}; {stateless['name']} without predict's state"


def _networks(networks: dict[str, Any]) -> str:
    by_state: dict[str, list[str]] = {}
    for name, network in networks.items():
        causes = " and ".join(obstacle["cause"] for obstacle in network["obstacles"])
        by_state.setdefault(f"not compiled, since {causes}" if causes else "compiled", []).append(name)
    return "; ".join(f"{' and '.join(names)} {state}" for state, names in by_state.items())
