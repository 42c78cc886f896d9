"""Two signs, in stored steps, that a task hides something which its episode's past would tell.

Chance outcomes show neither, since the past does not predict them. Nor does a task such as DoorKey, where
views look alike but what is in view decides whether a step pays.
"""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ext.replay.buffer import TransitionBuffer
from sb3_ext.replay.ring import Ring

MAX_STEPS, MAX_MOVES = 100_000, 4000
LAGS = (1, 2, 3, 4, 6, 8)
LEAST_TRIES = 50
# A quadratic in more entries, or with more actions, would be slow to fit.
MAX_ENTRIES, MAX_OUTPUTS = 24, 64
MOVES_PER_FEATURE = 10
# An entry with fewer values is a flag or a place on a grid, and has no velocity.
LEAST_VALUES = 100


class Cue(NamedTuple):
    """How much better a reward is guessed from a clue in the past."""

    steps_back: int | None  # None is the episode's first state
    share: float  # of the wrong guesses, which the clue saves
    z: float  # the saving, in standard errors


class Motion(NamedTuple):
    """The share of the variance of an entry's next change that is left unexplained."""

    without_past: float  # the least over the moving entries, since a velocity on show explains its position
    with_past: float  # that entry's


def best_cue(ring: Ring) -> Cue | None:
    """The clue that best tells whether a step pays more or less than usual. None if there is little to go on.

    Each try of a state-action pair is guessed to go as the pair's last try did, and as its last try with the
    same clue did. The second is never the newer, so rewards that drift do not look like a cue.
    """
    indices = ring.newest(MAX_STEPS)
    if len(indices) < LEAST_TRIES:
        return None
    rewards, pairs, states = ring.rewards[indices], ring.pair_keys[indices], ring.states[indices]
    outcomes, last_try = np.sign(rewards - np.median(rewards)), last_alike(pairs)
    is_surprise = (last_try >= 0) & (outcomes != outcomes[last_try])
    tries = np.isin(pairs, pairs[is_surprise]).nonzero()[0]
    if len(tries) < LEAST_TRIES:
        return None
    firsts = episode_firsts(ring, indices)[tries]
    clues = {None: firsts} | {lag: np.maximum(tries - lag * ring.n_envs, firsts) for lag in LAGS}
    cues = []
    for steps_back, places in clues.items():
        alike = last_alike(pairs[tries], states[places])
        was_wrong = is_surprise[tries][alike >= 0]
        is_wrong = (outcomes[tries] != outcomes[tries][alike])[alike >= 0]
        saved = int(was_wrong.sum() - is_wrong.sum())
        z = saved / math.sqrt(np.count_nonzero(was_wrong != is_wrong) or 1)
        cues.append(Cue(steps_back, saved / (int(was_wrong.sum()) or 1), z))
    return max(cues, key=lambda cue: cue.z)


def last_alike(*keys: np.ndarray) -> np.ndarray:
    """For each place, the latest earlier one at which every key is the same, or -1."""
    order, earlier = np.lexsort(keys), np.full(len(keys[0]), -1)
    is_same = np.all([key[order[1:]] == key[order[:-1]] for key in keys], axis=0)
    earlier[order[1:][is_same]] = order[:-1][is_same]
    return earlier


def episode_firsts(ring: Ring, indices: np.ndarray) -> np.ndarray:
    """For each of the newest transitions, the place among them of its episode's first."""
    places = np.arange(len(indices))
    goes_on = (places >= ring.n_envs) & ring.continues[indices - ring.n_envs]
    firsts = np.where(goes_on, 0, places)
    for env in range(ring.n_envs):
        firsts[env :: ring.n_envs] = np.maximum.accumulate(firsts[env :: ring.n_envs])
    return firsts


def motion(buffer: TransitionBuffer) -> Motion | None:
    """Fit each entry's next change by a quadratic in the observation, and then with the last step's too.

    None unless the observations are a few numbers, some of which move continuously.
    """
    ring, space, n_outputs = buffer.ring, buffer.observation_space, buffer.layout.n_outputs
    if not isinstance(space, spaces.Box) or spaces.flatdim(space) > MAX_ENTRIES or n_outputs > MAX_OUTPUTS:
        return None
    stored = ring.newest(MAX_STEPS)
    earlier = stored[ring.continues[stored]]
    earlier = earlier[:: len(earlier) // MAX_MOVES + 1]
    if len(earlier) < LEAST_VALUES:
        return None
    later = (earlier + ring.n_envs) % ring.size
    ids = ring.observations[earlier], ring.observations[later], ring.next_observations[later]
    before, now, after = (buffer.decode(own).reshape(len(own), -1).astype(float) for own in ids)
    changes = after - now
    is_moving = [len(np.unique(change)) >= LEAST_VALUES for change in changes.T]
    last_action, action = (np.eye(n_outputs)[ring.actions[own]].sum(1) for own in (earlier, later))
    scaled, (i, j) = _standardised(now), np.triu_indices(now.shape[1])
    present = np.hstack([action, scaled, scaled[:, i] * scaled[:, j]])
    both = np.hstack([present, last_action, _standardised(now - before)])
    if not any(is_moving) or len(now) < MOVES_PER_FEATURE * both.shape[1]:
        return None
    without_past, with_past = (_unexplained(features, changes[:, is_moving]) for features in (present, both))
    entry = without_past.argmin()
    return Motion(without_past.item(entry), with_past.item(entry))


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / np.where(np.ptp(values, axis=0), values.std(0), 1)


def _unexplained(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """1 - R^2 of least squares, for each target."""
    weights = np.linalg.lstsq(features.T @ features, features.T @ targets, rcond=None)[0]
    return (targets - features @ weights).var(0) / targets.var(0)
