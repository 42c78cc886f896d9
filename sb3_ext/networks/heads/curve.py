"""How Q varies along a continuous dimension: a quadratic spline, which is a sum of terms from broad to fine.

A position runs from 0 at the dimension's low to 1 at its high. The network gives each term's weight.
The finer a term, the smaller it is, so a curve stays smooth until the rewards show that it is not.
"""

import numpy as np
import torch as th

from sb3_ext.compiled.lanes import LANES

N_TERMS = N_SEGMENTS = LANES
# The first segment of those that are nearest to the low, to the middle and to the high, and the end.
CELLS = (0, N_SEGMENTS // 4, 3 * N_SEGMENTS // 4, N_SEGMENTS)
N_CELLS = len(CELLS) - 1
BROAD_SIZE, WAVE_SIZE = 0.65, 1.5


def _pieces() -> np.ndarray:
    """(terms, 3, segments): within a segment, a term is a + b t + c t^2, for t from 0 to 1."""
    knots = (np.arange(N_SEGMENTS + 2) - 0.5) / N_SEGMENTS
    broad = BROAD_SIZE * np.polynomial.legendre.legvander(2 * knots - 1, 2).T
    orders = np.arange(len(broad), N_TERMS)[:, None]
    points = np.concatenate([broad, WAVE_SIZE / orders * np.cos(np.pi * orders * knots)])
    left, middle, right = points[:, :-2], points[:, 1:-1], points[:, 2:]
    return np.stack([(left + middle) / 2, middle - left, (left + right) / 2 - middle], 1).astype(np.float32)


PIECES = _pieces()


def terms_at(positions: th.Tensor) -> th.Tensor:
    """Each term's value, on a new last axis."""
    scaled = N_SEGMENTS * positions
    segments = scaled.floor().clamp(max=N_SEGMENTS - 1)
    a, b, c = positions.new_tensor(PIECES).permute(2, 1, 0)[segments.long()].unbind(-2)
    t = (scaled - segments)[..., None]
    return a + t * (b + t * c)


def peaks(weights: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """The curve's highest value in each cell, and its position, given the terms' weights on the last axis."""
    a, b, c = (weights @ weights.new_tensor(PIECES).flatten(1)).split(N_SEGMENTS, dim=-1)
    vertex = (b / th.where(c < 0, -2 * c, 1.0)).clamp(0, 1)
    t = th.where(c < 0, vertex, (b + c > 0).to(b.dtype))
    values = a + t * (b + t * c)
    tops = [CELLS[i] + values[..., CELLS[i] : CELLS[i + 1]].argmax(-1) for i in range(N_CELLS)]
    segments = th.stack(tops, dim=-1)
    return values.gather(-1, segments), (segments + t.gather(-1, segments)) / N_SEGMENTS
