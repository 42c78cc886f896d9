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
    """It draws from endings, the best episodes' pairs, distinct pairs, and then recent steps or any."""

    random: Random
    length: int = 1
    ending_fraction: float = 0.0  # these are marked ``lucky``, since they are picked by how they turned out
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


@part
def _before_ending(sampler: Sampler, episodes: Episodes, length: int) -> int:
    """The step from which a sequence of this length ends at a termination, or -1 if that is overwritten."""
    ring, kept = episodes.ring, min(episodes.n_endings, len(episodes.endings))
    first = episodes.endings[below(sampler.random, kept)] - (length - 1) * ring.n_envs
    return first % ring.size if first >= max(ring.n_added - ring.size, 0) else -1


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
    has_endings = sampler.ending_fraction > 0 and episodes.n_endings > 0
    n_endings, n_distinct = int(n_left * sampler.ending_fraction + uniform(random)) if has_endings else 0, -1
    for start in range(0, count, sampler.length):
        length, favoured, is_lucky = min(sampler.length, count - start), -1, False
        if n_endings:
            favoured, n_endings = _before_ending(sampler, episodes, length), n_endings - 1
            is_lucky = favoured >= 0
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
