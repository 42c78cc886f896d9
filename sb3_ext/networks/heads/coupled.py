"""Q of an action whose dimensions are chosen in turn, each knowing the earlier ones (Metz et al. 2017)."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_ext.networks.actions import ActionLayout
from sb3_ext.networks.heads.curve import N_TERMS, peaks, terms_at
from sb3_ext.networks.heads.dimensions import BLAME, CONTEXT, NEAR, Head
from sb3_ext.networks.layers.twin import Site

# Of all the dimensions' together. Smaller ones learn late how continuous dimensions interact, and larger ones
# overfit discrete dimensions that do not.
FINE_EMBEDDING_SIZE, EMBEDDING_SIZE = 6.0, 1.5


class Choice(NamedTuple):
    """One dimension's value: its place among that head's outputs, and its position if it is continuous."""

    place: th.Tensor
    position: th.Tensor


class CoupledHead(nn.Module):
    """Reads the network's last layer, which gives each dimension k its own scores u_k, and then a context g.

        z_k = u_k + W_k relu(g + the earlier dimensions' embeddings)
        Q(s, a) = the mean over k of max u_k - (max z_k - z_k[a_k])

    Choosing the best of each z_k in turn leaves nothing to subtract. So that is exactly the best action, and
    V(s) is the mean of the max u_k. Any Q can be written so, at a cost that grows with the sum of the
    dimensions' sizes. A continuous dimension's scores are the weights of a ``curve``.

    The methods take ``outputs`` shaped (batch, estimates, ``width``), and ``legal`` as the layout has it.

    :ivar starts: of each dimension's scores, and of the context
    """

    starts: th.Tensor
    weight: th.Tensor
    embeddings: th.Tensor

    def __init__(self, layout: ActionLayout) -> None:
        super().__init__()
        self.heads, self.is_fine = layout.heads.tolist(), layout.is_fine.tolist()
        self._starts = [0, *accumulate(np.where(layout.is_fine, N_TERMS, np.diff(layout.heads)).tolist())]
        self.register_buffer("starts", th.tensor(self._starts))
        self.n_heads, self.n_scores = layout.n_heads, self._starts[-1]
        shape = self.n_scores, CONTEXT * (self.n_heads > 1)
        self.width = sum(shape)
        sizes = np.where(layout.is_fine, FINE_EMBEDDING_SIZE, EMBEDDING_SIZE).repeat(np.diff(self._starts))
        for name, values in {
            "weight": th.zeros(shape),
            "embeddings": th.from_numpy(sizes).float()[:, None] * th.randn(shape) / self.n_heads**0.5,
        }.items():
            setattr(self, name, nn.Parameter(values) if values.numel() else values)

    def best_value(self, outputs: th.Tensor, chooser: th.Tensor, legal: th.Tensor) -> th.Tensor:
        """V(s), or with another network's outputs as the ``chooser`` double Q's."""
        total, barred = outputs.new_zeros(outputs.shape[:2]), _barred(legal)
        for k, (own, other) in enumerate(zip(self._own(outputs), self._own(chooser), strict=True)):
            total = total + self._value(k, own, self._best(k, other, barred))
        return total / self.n_heads

    def shortfall(
        self, outputs: th.Tensor, legal: th.Tensor, actions: th.Tensor, positions: th.Tensor
    ) -> tuple[th.Tensor, th.Tensor]:
        """V(s) - Q(s, a), and whether a is the greedy action or ``NEAR`` it."""
        barred, places = _barred(legal), actions - actions.new_tensor(self.heads[:-1])
        hidden, gaps, are_near = outputs[..., self.n_scores :], [], []
        for k, own in enumerate(self._own(outputs)):
            scores = self._coupled(k, own, hidden)
            best, taken = self._best(k, scores, barred), Choice(places[:, k, None], positions[:, k, None])
            gaps.append(self._value(k, scores, best) - self._value(k, scores, taken))
            distance = best.position - taken.position if self.is_fine[k] else best.place - taken.place
            are_near.append(distance.abs() < NEAR)
            hidden = self._after(k, taken, hidden)
        total, is_greedy = th.zeros_like(gaps[0]), th.ones_like(are_near[0])
        for gap, is_near in zip(gaps[::-1], are_near[::-1], strict=True):
            total = total + gap.detach() + th.where(is_greedy, 1, BLAME) * (gap - gap.detach())
            is_greedy = is_greedy & is_near
        return total / self.n_heads, is_greedy

    def choose(self, outputs: th.Tensor, extra: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """For one estimate: the layout's best outputs, once each has its ``extra``, and their positions."""
        choices = [choice for _, choice in self._walk(outputs[:, None], extra)]
        places, positions = (th.cat(parts, dim=1) for parts in zip(*choices, strict=True))
        return places + places.new_tensor(self.heads[:-1]), positions

    def by_output(self, outputs: th.Tensor, legal: th.Tensor | None = None) -> th.Tensor:
        """A score for each of the layout's outputs, after the greedy choices of the earlier dimensions.

        As without this head, Q is the mean of one from each dimension.
        """
        extra = outputs.new_zeros(outputs.shape[0], self.heads[-1]) if legal is None else _barred(legal)
        parts = []
        for k, (own, (tops, best)) in enumerate(
            zip(self._own(outputs), self._walk(outputs, extra), strict=True)
        ):
            level = self._value(k, own, self._best(k, own, extra))
            parts.append(tops - tops.gather(-1, best.place[..., None]) + level[..., None])
        return th.cat(parts, dim=-1)

    def twin(self, site: Site | None = None) -> Head:
        """It shares the weights, if they are on the CPU."""
        head = Head(np.array(self.heads), np.array(self._starts), np.array(self.is_fine))
        head.weight, head.embeddings = (each.numpy(force=True) for each in (self.weight, self.embeddings))
        gradients = site.gradients if site else {}
        head.weight_gradient = gradients.get(self.weight, head.weight[:0])
        head.embeddings_gradient = gradients.get(self.embeddings, head.weight[:0])
        return head

    def _walk(self, outputs: th.Tensor, extra: th.Tensor) -> Iterator[tuple[th.Tensor, Choice]]:
        """Each dimension's outputs' scores, and its best choice."""
        hidden = outputs[..., self.n_scores :]
        for k, own in enumerate(self._own(outputs)):
            scores = self._coupled(k, own, hidden)
            best = self._best(k, scores, extra)
            yield peaks(scores)[0] if self.is_fine[k] else scores, best
            hidden = self._after(k, best, hidden)

    def _own(self, outputs: th.Tensor) -> tuple[th.Tensor, ...]:
        return outputs[..., : self.n_scores].split(np.diff(self._starts).tolist(), dim=-1)

    def _coupled(self, k: int, own: th.Tensor, hidden: th.Tensor) -> th.Tensor:
        return own + hidden.relu() @ self.weight[self._starts[k] : self._starts[k + 1]].T if k else own

    def _after(self, k: int, choice: Choice, hidden: th.Tensor) -> th.Tensor:
        if k + 1 == self.n_heads:
            return hidden
        return hidden + self._features(k, choice) @ self.embeddings[self._starts[k] : self._starts[k + 1]]

    def _best(self, k: int, scores: th.Tensor, extra: th.Tensor) -> Choice:
        tops, positions = peaks(scores.detach()) if self.is_fine[k] else (scores, th.zeros_like(scores))
        place = (tops + extra[:, None, self.heads[k] : self.heads[k + 1]]).argmax(-1)
        return Choice(place, positions.gather(-1, place[..., None])[..., 0])

    def _value(self, k: int, scores: th.Tensor, choice: Choice) -> th.Tensor:
        return (scores * self._features(k, choice)).sum(-1)

    def _features(self, k: int, choice: Choice) -> th.Tensor:
        if self.is_fine[k]:
            return terms_at(choice.position)
        return F.one_hot(choice.place, self.heads[k + 1] - self.heads[k]).float()


def _barred(legal: th.Tensor) -> th.Tensor:
    return th.where(legal, 0.0, -th.inf)
