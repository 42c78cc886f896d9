"""What is wrong with a run, judged from its diagnostics, and what to do about it."""

from typing import Any

# Fewer rewards than this, with none in the last half of the run, were luck that it could not repeat.
FEW_REWARDS = 10
# A run that earns within this share of the range of returns from its best episode's needs no memory.
LEAST_SHORTFALL = 0.1
# In fewer episodes, guessing may earn that much.
LEAST_EPISODES = 10
# A cue must save this share of the wrong guesses, by this many standard errors.
LEAST_SHARE, LEAST_Z = 0.1, 4.0
# A velocity is hidden if this share of a change is unexplained, and the last step explains this much of it.
LEAST_UNEXPLAINED, LEAST_EXPLAINED = 0.2, 0.8


def warnings_of(report: dict[str, Any]) -> dict[str, str]:
    """A sentence or two for each fault, by its name."""
    found = {"no_reward": _no_reward(report), "memory": _memory(report), "slow": _slow(report)}
    return {name: text for name, text in found.items() if text}


def _no_reward(report: dict[str, Any]) -> str | None:
    rewards = report["rewards"]
    if not rewards or rewards["steps_counted"] < report["steps"]:  # the steps not counted may have paid
        return None
    found = rewards["found"]
    if rewards["is_flat"]:
        fault = f"Every step paid {rewards['most']:g}, so there was nothing to learn."
        if rewards["most"] > 0:
            return f"{fault} If failing should end an episode, check that the task returns terminated=True."
        check = "check that the goal pays, and can be reached within the time limit"
        return f"{fault} {_to_find_rewards(report, check)}"
    if 0 < found["count"] < FEW_REWARDS and found["last_step"] < report["steps"] / 2:
        remedy = _to_find_rewards(report, "check that the goal is easily within the time limit")
        return f"Rewards were too rare to learn from. {remedy}"
    return None


def _to_find_rewards(report: dict[str, Any], check: str) -> str:
    if not report["explores"]:
        return "This agent explores only at random: use approx-rnd (ApproxRNDDQN)."
    if report["states"] is None:
        return f"Train for longer, and {check}."
    if report["states"]["new_lately"]:
        return f"New states still turn up, so train for longer. Failing that, {check}."
    return f"No new states turn up, so {check}."


def _memory(report: dict[str, Any]) -> str | None:
    cue, motion = report["memory"]["cue"], report["memory"]["motion"]
    if report["memory"]["is_on"] or _earns_its_best(report):
        return None
    remedy = "Give the agent memory=True."
    if cue and cue["share"] >= LEAST_SHARE and cue["z"] >= LEAST_Z:
        return f"Rewards depend on something seen earlier in the episode. {remedy}"
    unexplained = motion["without_past"] if motion else 0.0
    if unexplained >= LEAST_UNEXPLAINED and motion["with_past"] <= (1 - LEAST_EXPLAINED) * unexplained:
        return f"The observations seem to hide velocities: the last step predicts the next. {remedy}"
    return None


def _earns_its_best(report: dict[str, Any]) -> bool:
    greedy, returns = report["policy"] and report["policy"]["greedy_return"], report["returns"]
    if greedy is None or returns is None or report["policy"]["greedy_episodes"] < LEAST_EPISODES:
        return False
    return returns["best"] - greedy <= LEAST_SHORTFALL * (returns["best"] - returns["worst"])


def _slow(report: dict[str, Any]) -> str | None:
    found = [obstacle for network in report["networks"].values() for obstacle in network["obstacles"]]
    remedies = dict.fromkeys(obstacle["remedy"] for obstacle in found)
    if not found or None in remedies:
        return None
    return f"Training is several times slower than it could be. To compile it, {' and '.join(remedies)}."
