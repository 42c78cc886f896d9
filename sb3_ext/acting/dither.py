"""Where in its cell a fine action falls, in training. Exploring only chooses the cell."""

from sb3_ext.acting.actor import Actor
from sb3_ext.compiled.hashing import uniform
from sb3_ext.compiled.jit import inlined, kernel
from sb3_ext.networks.heads.curve import N_CELLS

# Noise on the best position is of any size between these, as shares of the whole range.
LEAST_NOISE, MOST_NOISE = 0.01, 0.4
# Positions stay this far inside their cell, so that rounding leaves them there.
MARGIN = 1e-4


@inlined
def _cell(actor: Actor, env: int, head: int) -> tuple[float, float, float]:
    """The lowest position, the level and the highest position of the chosen output."""
    level = (actor.actions[env, head] - actor.heads[head]) / (N_CELLS - 1)
    reach = 0.5 / (N_CELLS - 1) - MARGIN
    return max(level - reach, 0.0), level, min(level + reach, 1.0)


@kernel
def place_randomly(actor: Actor, env: int) -> None:
    for head in range(actor.actions.shape[1]):
        low, _, high = _cell(actor, env, head)
        actor.positions[env, head] = low + (high - low) * uniform(actor.random)


@kernel
def dither(actor: Actor) -> None:
    """The boldest episodes keep to the extremes and the middle. Others try around the best position."""
    for env in range(len(actor.actions)):
        is_bold = actor.exploring.explores[env] and not actor.exploring.surveys[env]
        noise = LEAST_NOISE * (MOST_NOISE / LEAST_NOISE) ** uniform(actor.random)
        for head in range(actor.actions.shape[1] * (not actor.playing.is_greedy[env])):
            low, level, high = _cell(actor, env, head)
            near = actor.peaks[env, actor.actions[env, head]] + noise * (2 * uniform(actor.random) - 1)
            actor.positions[env, head] = level if is_bold else min(max(near, low), high)
