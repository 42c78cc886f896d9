"""Drawing sequences of steps from replay."""

from sb3_ext.compiled.hashing import Random, below, uniform
from sb3_ext.compiled.jit import kernel, part
from sb3_ext.compiled.structs import Struct
from sb3_ext.replay.batch import Batch
from sb3_ext.replay.episodes import Episodes
from sb3_ext.replay.groups import any_member, count_of
from sb3_ext.replay.ring import Ring

RECENT_STEPS = 500
# The chance that a best episode's step is replayed as it happened, where there is a choice.
LUCKY_SHARE = 0.5


class Sampler(Struct):
    """It draws from the best episodes' pairs, then from distinct pairs, then from recent steps or any."""

    random: Random
    length: int = 1
    best_fraction: float = 0.0
    distinct_fraction: float = 0.0  # of the rest, drawn evenly over state-action pairs
    recent_fraction: float = 0.0  # of the rest again
    # Whether a favoured step starts its sequence. The steps that led to it are a selection of lucky outcomes.
    is_unbiased: bool = False
    # Whether it may draw a step for how well it turned out, and mark it ``lucky``.
    may_pick_by_outcome: bool = False


@part
def _from_best(sampler: Sampler, episodes: Episodes) -> tuple[int, bool]:
    """A step of the best episodes or any other with its state and action, or -1; and whether it is lucky.

    Taking any try of a pair keeps its outcomes in proportion, unless it has been tried only once.
    """
    pairs, random = episodes.ring.pairs, sampler.random
    step = episodes.best[below(random, len(episodes.best))]
    key = episodes.ring.pair_keys[step]
    if count_of(pairs, key) == 1 or (sampler.may_pick_by_outcome and uniform(random) < LUCKY_SHARE):
        return (step, True) if sampler.may_pick_by_outcome else (-1, False)
    return any_member(pairs, key, random), False


@kernel
def draw_sequences(sampler: Sampler, episodes: Episodes, batch: Batch) -> None:
    """Fill in ``indices`` with sequences of one env's steps, and ``follows`` and ``lucky``.

    Each lies at random around the step that was drawn. It carries on over an episode's end, since stopping
    there would draw endings less often than other steps.
    """
    ring, random, count = episodes.ring, sampler.random, len(batch.indices)
    newest, stored, n_left = ring.n_added - 1, min(ring.n_added, ring.size), -(-count // sampler.length)
    # Rounding at random keeps small shares.
    n_best = int(n_left * sampler.best_fraction + uniform(random)) if len(episodes.best) else 0
    n_distinct = -1
    for start in range(0, count, sampler.length):
        length, favoured, is_lucky = min(sampler.length, count - start), -1, False
        while favoured < 0 and n_best:
            favoured, is_lucky = _from_best(sampler, episodes)
            n_best -= 1
        if favoured < 0 and n_distinct < 0:
            n_distinct = int(n_left * sampler.distinct_fraction + uniform(random))
        if favoured < 0 and n_distinct:
            favoured = any_member(ring.pairs, ring.pairs.keys[below(random, ring.pairs.n)], random)
            n_distinct -= 1
        span = min(RECENT_STEPS, stored) if uniform(random) < sampler.recent_fraction else stored
        age = below(random, span) if favoured < 0 else (newest - favoured) % ring.size
        if favoured < 0 or not sampler.is_unbiased:
            age += below(random, length) * ring.n_envs
        for i in range(start, start + length):
            # Ages wrap round within what is stored, so that every step is as likely as any other.
            batch.indices[i] = index = (newest - (age - (i - start) * ring.n_envs) % stored) % ring.size
            batch.follows[i] = i + 1 < start + length and ring.continues[index]
            batch.lucky[i] = is_lucky
        n_left -= 1


@kernel
def gather(ring: Ring, batch: Batch) -> None:
    """Copy in the transitions' observations, actions and masks. ``merge_rows`` is still to be called."""
    for i, index in enumerate(batch.indices):
        batch.rows[i], batch.next_rows[i] = ring.observations[index], ring.next_observations[index]
        for head in range(ring.actions.shape[1]):
            batch.actions[i, head] = ring.actions[index, head]
        for head in range(ring.positions.shape[1]):
            batch.positions[i, head] = ring.positions[index, head]
        for member in range(ring.masks.shape[1] * batch.is_bootstrapped):
            batch.masks[i, member] = ring.masks[index, member]
        for output in range(ring.legal.shape[1]):
            batch.legal[i, output] = ring.legal[index, output]
            batch.next_legal[i, output] = ring.next_legal[index, output]
