"""The learnt core: a hidden layer, and a recurrence whose units read only that and the past."""

from dataclasses import replace

import numpy as np
import torch as th
from torch import nn

from sb3_ext.compiled.dense import add_to, copy_columns
from sb3_ext.compiled.jit import F, IndexTable, Indices, Matrix, Vector, part
from sb3_ext.compiled.lanes import LANES, load, store
from sb3_ext.compiled.scratch import empty_matrix, zero_matrix
from sb3_ext.compiled.structs import Struct
from sb3_ext.networks.chain import Tape, run, step_back
from sb3_ext.networks.layers.linear import InputLinear
from sb3_ext.networks.layers.twin import Site, Twin
from sb3_ext.networks.memory import Memory
from sb3_ext.observations.inputs import Inputs

N_AVERAGING, N_PEAKS = 32, 32
N_GATED = N_AVERAGING + N_PEAKS
# The delay line holds so many numbers from each of so many steps.
N_CHANNELS, N_DELAYS = 3, 40
SIZE = N_GATED + N_CHANNELS * N_DELAYS
# The gating layer gives each gated unit's u, then each one's c, and then the line's new numbers.
N_GATING = 2 * N_GATED + N_CHANNELS
# At first, the units of each kind keep a value for between these many steps.
AVERAGING_SPANS, PEAK_SPANS = (0.3, 300), (10, 3000)
# What the head sees of the line fades over this many steps, since the recent ones are likelier to matter.
FADING_STEPS = 25
# What the head sees of the carry is multiplied by this, to stand level with the hidden layer.
GAIN = 2.0
# The gate is a sigmoid whose exponential is (1 + x / 32)^32, which vectorises. It is flat past this.
STEEPEST = 12.0
# A twin that learns keeps the gating of so many rows from one pass to the other.
KEPT_ROWS = 256


def gates_of(u: th.Tensor) -> th.Tensor:
    return 1 / (1 + (1 - u.clamp(-STEEPEST, STEEPEST) / 32) ** 32)


class Recurrence(nn.Module):
    """From the features and a ``Memory`` to the hidden layer h and the new carry m, side by side.

    h reads the features, the last action and the tries. Each unit's gate g and candidate c are linear in h:

        an averaging unit   m = (1 - g) m + g c, and starts an episode at c
        a peak unit         m = max((1 - g) m, c)
        the delay line      takes in a few more c, and moves its older ones along

    The first can hold a value, the second keeps a glimpse, and the third tells just when something came.
    """

    gains: th.Tensor

    def __init__(self, n_features: int, n_actions: int, width: int, activation_fn: type[nn.Module]) -> None:
        super().__init__()
        self.n_actions = n_actions
        self.carry_size, self.out_features = SIZE, width + SIZE
        first = InputLinear(n_features + 2 * n_actions, width)
        self.hidden = nn.Sequential(first, nn.LayerNorm(width, elementwise_affine=False), activation_fn())
        self.gating = InputLinear(width, N_GATING)
        spans = [np.geomspace(*AVERAGING_SPANS, N_AVERAGING), np.geomspace(*PEAK_SPANS, N_PEAKS)]
        with th.no_grad():  # a gate of 1 / (1 + span)
            self.gating.bias[:N_GATED] = th.from_numpy(32 * (1 - np.concatenate(spans) ** (1 / 32)))
        ages = th.cat([th.zeros(N_GATED), th.arange(N_DELAYS).repeat_interleave(N_CHANNELS)])
        self.register_buffer("gains", GAIN * th.exp(-ages / FADING_STEPS))

    def forward(self, features: th.Tensor, memory: Memory, inputs: Inputs) -> tuple[th.Tensor, th.Tensor]:
        """The head's inputs, and the new carry."""
        hidden = self.hidden(th.cat([features, memory.last_action, memory.tries], dim=1))
        u, candidates, newest = self.gating(hidden).split([N_GATED, N_GATED, N_CHANNELS], dim=1)
        is_peak = th.arange(N_GATED, device=u.device) >= N_AVERAGING
        gates = th.where(memory.is_first & ~is_peak, 1.0, gates_of(u))

        def step(before: th.Tensor) -> th.Tensor:
            kept = (1 - gates) * before[:, :N_GATED]
            gated = th.where(
                is_peak, th.where(candidates > kept, candidates, kept), kept + gates * candidates
            )
            return th.cat([gated, newest, before[:, N_GATED : SIZE - N_CHANNELS]], dim=1)

        carry = memory.unroll(step)
        return th.cat([hidden, self.gains * carry], dim=1), carry


class Recurrent(Struct):
    layers: IndexTable  # the hidden layer's twins, and then the gating's
    n_actions: int
    gains: Vector
    kept: Matrix


@part
def _inner_tape(core: Recurrent, ids: Indices, x: Matrix, n_layers: int) -> Tape:
    """With all the layers it ends with h, and then each unit's u and c."""
    tape = [empty_matrix(len(x), x.shape[1] - SIZE - 1)]
    copy_columns(x, 0, tape[0], 0, tape[0].shape[1])
    run(core.layers[:n_layers], ids, tape)
    return tape


@part
def _old_carry(x: Matrix, news: Matrix, i: int) -> Vector:
    return news[int(x[i, -1]) - 1] if x[i, -1] else x[i, x.shape[1] - SIZE - 1 :]


@part
def _unroll(core: Recurrent, x: Matrix, gating: Matrix, has_line: bool) -> tuple[Matrix, Matrix]:
    """Each row's gates and its new carry. The line's slopes do not depend on what it holds."""
    gates, news = empty_matrix(len(x), N_GATED), empty_matrix(len(x), SIZE)
    carry_at = x.shape[1] - SIZE - 1
    for i in range(len(x)):
        g, old, new, u, c = gates[i], _old_carry(x, news, i), news[i], gating[i], gating[i, N_GATED:]
        for j in range(N_GATED):
            power = F(1) - min(max(u[j], F(-STEEPEST)), F(STEEPEST)) / F(32)
            power *= power
            power *= power
            power *= power
            power *= power
            g[j] = F(1) / (F(1) + power * power)
        if not x[i, carry_at - 2 * core.n_actions : carry_at - core.n_actions].any():
            g[:N_AVERAGING].fill(1)
        for j in range(0, N_GATED, LANES):
            store(new, j, load(old, j))
        for j in range(N_GATED):
            kept = (F(1) - g[j]) * new[j]
            new[j] = kept + g[j] * c[j] if j < N_AVERAGING else c[j] if c[j] > kept else kept
        if has_line:
            for j in range(N_GATED, SIZE - N_CHANNELS, LANES):
                store(new, j + N_CHANNELS, load(old, j))
            for j in range(N_GATED, N_GATED + N_CHANNELS):
                new[j] = c[j]
    return gates, news


@part
def forward(core: Recurrent, ids: Indices, x: Matrix) -> Matrix:
    tape, gains = _inner_tape(core, ids, x, len(core.layers)), core.gains
    copy_columns(tape[-1], 0, core.kept[: len(x)], 0, N_GATING)
    hidden, carries = tape[-2], _unroll(core, x, tape[-1], True)[1]
    y = empty_matrix(len(x), hidden.shape[1] + SIZE)
    copy_columns(hidden, 0, y, 0, hidden.shape[1])
    for i in range(len(x)):
        own = y[i, hidden.shape[1] :]
        for j in range(SIZE):
            own[j] = gains[j] * carries[i, j]
    return y


@part
def _gating_slopes(core: Recurrent, x: Matrix, gating: Matrix, dy: Matrix) -> Matrix:
    """Back along each sequence. A row's link is to an earlier row."""
    gains, (gates, news) = core.gains, _unroll(core, x, gating, False)
    slopes, later = empty_matrix(*gating.shape), zero_matrix(len(x) + 1, SIZE)
    for i in range(len(x) - 1, -1, -1):
        g, old, u, c = gates[i], _old_carry(x, news, i), gating[i], gating[i, N_GATED:]
        du, dc, own, back = slopes[i], slopes[i, N_GATED:], dy[i, dy.shape[1] - SIZE :], later[i + 1]
        for j in range(SIZE):
            back[j] += gains[j] * own[j]
        for j in range(N_GATED):
            dm, keep = back[j], F(1) - g[j]
            is_peak, is_new = j >= N_AVERAGING, c[j] > keep * old[j]
            through = F(0) if is_peak & is_new else dm
            dc[j] = dm - through if is_peak else dm * g[j]
            steepness = g[j] * keep / (F(1) - u[j] / F(32)) if abs(u[j]) < F(STEEPEST) else F(0)
            du[j], back[j] = through * ((F(0) if is_peak else c[j]) - old[j]) * steepness, through * keep
        for j in range(N_GATED, N_GATED + N_CHANNELS):
            dc[j] = back[j]
        earlier = later[int(x[i, -1])]
        for j in range(0, N_GATED, LANES):
            store(earlier, j, load(earlier, j) + load(back, j))
        for j in range(N_GATED, SIZE - N_CHANNELS, LANES):
            store(earlier, j, load(earlier, j) + load(back, j + N_CHANNELS))
    return slopes


@part
def backward(core: Recurrent, ids: Indices, x: Matrix, y: Matrix, dy: Matrix) -> Matrix:
    last, is_kept = len(core.layers) - 1, len(x) <= len(core.kept)
    tape = _inner_tape(core, ids, x, last if is_kept else last + 1)
    if is_kept:
        tape.append(core.kept[: len(x)])
    slopes = step_back(core.layers[last], ids, tape[-2], tape[-1], _gating_slopes(core, x, tape[-1], dy))
    direct = empty_matrix(*slopes.shape)
    copy_columns(dy, 0, direct, 0, direct.shape[1])
    add_to(slopes, direct)
    for place in range(last - 1, -1, -1):
        slopes = step_back(core.layers[place], ids, tape[place], tape[place + 1], slopes)
    dx = zero_matrix(*x.shape)
    copy_columns(slopes, 0, dx, 0, slopes.shape[1])
    return dx


def twin(layer: Recurrence, site: Site) -> Twin | None:
    inside = replace(site, width=site.width - SIZE - 1)
    if (twins := site.twins_of([layer.hidden, layer.gating], inside)) is None:
        return None
    core = Recurrent(
        n_actions=layer.n_actions, kept=np.zeros((KEPT_ROWS * bool(site.gradients), N_GATING), F)
    )
    core.gains = layer.gains.numpy()
    changes = {"features": None, "width": layer.out_features}
    return Twin(core, forward, backward, changes, site.features, inner=twins)
