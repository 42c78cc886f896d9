"""Q_novel: the value of novelty alone, apart from the task's rewards, after Agent57 (Badia et al. 2020)."""

from collections.abc import Callable

from sb3_ext.acting.discovery import Discovery
from sb3_ext.compiled.jit import kernel
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.q import Networks
from sb3_ext.replay.batch import Batch, merge_rows
from sb3_ext.replay.episodes import Episodes
from sb3_ext.replay.experience import Experience
from sb3_ext.replay.groups import count_of
from sb3_ext.replay.ring import has_terminated
from sb3_ext.replay.samplers import Sampler, draw_sequences, gather
from sb3_ext.storage.parts import Record
from sb3_ext.values.optimism import Optimism
from sb3_ext.values.value import Situation, Value, no_memory

GAMMA = 0.98
# Once nothing is new, Q_novel earns this over sqrt(N), so that it leads back to pairs that were seldom tried.
RETRY_BONUS = 0.5


class NoveltyObjective(Struct):
    first_visits_only: bool
    carry_on: bool
    retry_bonus: float


@kernel
def fill_novelty_batch(
    objective: NoveltyObjective, sampler: Sampler, episodes: Episodes, batch: Batch
) -> None:
    """All but the bonus. Its rows are states, so that noise is never new."""
    ring = episodes.ring
    draw_sequences(sampler, episodes, batch)
    gather(ring, batch)
    for i, index in enumerate(batch.indices):
        batch.rows[i], batch.next_rows[i] = ring.states[index], ring.next_states[index]
        ended, is_newest = has_terminated(ring, index), (ring.n_added - 1 - index) % ring.size < ring.n_envs
        batch.discounts[i] = GAMMA if objective.carry_on or not ended else 0.0
        # Rare things lie near a goal. If taking it led away from them, exploring would learn to refuse it.
        is_goal = ended and ring.rewards[index] > max(episodes.extremes[0, 1], 0)
        if is_goal or (ended and not is_newest):
            following = index if is_goal else (index + ring.n_envs) % ring.size
            batch.next_rows[i] = ring.states[following]
            for output in range(ring.legal.shape[1]):
                batch.next_legal[i, output] = ring.legal[following, output]
        batch.earns[i] = not (objective.first_visits_only and episodes.revisits[index])
        tries = count_of(ring.pairs, ring.pair_keys[index]) if objective.retry_bonus else 1
        batch.rewards[i, 0] = objective.retry_bonus / tries**0.5
    merge_rows(batch)


class NoveltyValue(Value):
    """It has no target network, and learns by the optimistic backup."""

    LOSS = "train/novelty_loss"

    def __init__(
        self, experience: Experience, networks: Callable[[], Networks], discovery: Discovery, bonus: Optimism
    ) -> None:
        super().__init__(experience, networks)
        self.discovery, self.bonus, self.objective = discovery, bonus, NoveltyObjective()
        self.backup.huber, self.backup.trace = True, 1.0

    def tune(self) -> None:
        config, sampler, objective = self.config, self.sampler, self.objective
        sampler.length, sampler.distinct_fraction = config.n_steps, config.distinct_fraction
        sampler.recent_fraction = config.recent_fraction
        objective.first_visits_only, objective.carry_on = config.first_visits_only, config.carry_on
        objective.retry_bonus = RETRY_BONUS if self.discovery.forced_tries else 0.0
        self.backup.advantage_coef = config.novelty_advantage

    def score(self, now: Situation) -> None:
        self.scores[:] = self.learner.values(now.states, now.memory)
        if now.n_greedy and now.states is not now.observations:  # ``predict`` gives it those as they are
            self.scores[now.is_greedy] = self.learner.values(now.observations, now.memory)[now.is_greedy]

    def fill(self, batch: Batch) -> None:
        fill_novelty_batch(self.objective, self.sampler, self.experience.episodes, batch)
        self.bonus.add_to(batch)

    def log(self, record: Record) -> None:
        states = self.experience.recent_states()
        record(
            "train/novelty_value", self.learner.values(states, no_memory(len(states))).max(2).mean().item()
        )
