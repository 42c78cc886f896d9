"""Measuring from replay which inputs a bonus should heed most. See ``observations/focus.py``."""

import numpy as np
import torch as th

from sb3_ext.networks.extractors import GridExtractor
from sb3_ext.observations.focus import aloneness_of, focus_weights
from sb3_ext.replay.experience import Experience
from sb3_ext.values.optimism import Optimism

# It measures each time that the steps have doubled, and also at this interval, among so many of the latest.
FIRST_LOOK, INTERVAL, SPAN = 2**8, 2**14, 2**17
# The actions share a sample of this many steps, or fewer if it would hold more numbers than the second.
SAMPLE_STEPS, SAMPLE_NUMBERS = 2048, 2**22
LEAST_SAMPLE = 8


def follow_focus(optimism: Optimism, extractor: GridExtractor, n_steps: int) -> None:
    """So many steps have gone by since the last call."""
    bonus, experience = optimism.bonus, optimism.experience
    bonus.age_focus(n_steps, experience.random.generator)
    now, before = experience.ring.n_added, experience.ring.n_added - n_steps
    has_doubled = now >= FIRST_LOOK and now.bit_length() > before.bit_length()
    if has_doubled or now // INTERVAL > before // INTERVAL:
        weights = measured_focus(experience, extractor.cell_numbers().numpy())
        if not np.allclose(bonus.focus.numpy(force=True), weights):
            optimism.set_focus(th.tensor(weights, dtype=th.float32, device=experience.reader.device))


def measured_focus(experience: Experience, cells: np.ndarray) -> np.ndarray:
    """For each flattened input, given the number of its cell."""
    ring, reader = experience.ring, experience.reader
    recent = ring.newest(SPAN // experience.layout.n_heads)  # each output scans every head
    actions, has_moved = ring.actions[recent], ring.states[recent] != ring.next_states[recent]
    size = max(min(SAMPLE_STEPS, SAMPLE_NUMBERS // len(cells)) // experience.layout.n_outputs, LEAST_SAMPLE)

    def changes(output: int) -> tuple[np.ndarray, float]:
        is_own = (actions == output).any(1)
        moves = recent[is_own & has_moved]
        sample = moves[:: len(moves) // size + 1]
        flags = np.zeros((len(sample), cells.max() + 1), bool)
        if len(sample):
            before, after = (reader.of_ids(ids[sample]).rows for ids in (ring.states, ring.next_states))
            steps, entries = (before != after).nonzero()
            flags[steps, cells[entries]] = True
        return flags, len(moves) / is_own.sum()

    return focus_weights(aloneness_of(map(changes, np.unique(actions)))[cells])
