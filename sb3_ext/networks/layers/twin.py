"""What a layer's file gives ``compile``, and what it is told.

A twin is a ``Struct`` and two parts, on matrices that have a row for each observation of ``ids``:

    forward(struct, ids, x) -> y
    backward(struct, ids, x, y, dy) -> dx

dy and dx are the loss's slopes by y and x. ``backward`` may overwrite dy, and adds to its parameters'
gradients unless those are empty. It is given the first rows of the last ``forward``. Both may return scratch
matrices. A network's first x holds only its memory, if it has any: a layer that reads observations looks
their rows up by id.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_ext.compiled.structs import Struct
from sb3_ext.observations.rows import RowSource, Tables


class Image(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Site:
    """A layer's place in a network.

    :param width: of x
    :param features: the observations' rows, until a layer has read them. They come before x
    :param image: the shape of x, whose channels are last, or else of the ``features``
    :param is_first: whether no earlier layer has parameters, so that nothing needs dx
    :param member: which of an ensemble's it is, in a layer that holds them all
    :param gradients: by parameter. A network that does not learn has none
    :param touched: by parameter, a flag for each row that the optimiser may otherwise skip
    :param twins_of: gives the twins of some layers at a site, or None. It is for a layer that holds others
    """

    tables: Tables
    width: int = 0
    features: RowSource | None = None
    image: Image | None = None
    has_channels_last: bool = True
    is_first: bool = True
    member: int | None = None
    gradients: Mapping[th.Tensor, np.ndarray] = field(default_factory=dict)
    touched: Mapping[th.Tensor, np.ndarray] = field(default_factory=dict)
    twins_of: Callable[[Sequence[th.nn.Module], "Site"], list["Twin"] | None] = lambda layers, site: None

    def views(self, parameter: th.Tensor, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        """This member's part of ``parameter`` and of its gradient, in this shape."""
        index = ... if self.member is None else self.member
        weights = parameter.detach().numpy()[index].reshape(shape)
        gradient = self.gradients.get(parameter)
        return weights, weights[:0] if gradient is None else gradient[index].reshape(shape)

    def flags(self, parameter: th.Tensor, count: int) -> np.ndarray:
        return self.touched.get(parameter, np.zeros(count, bool))


class Twin(NamedTuple):
    """
    :param changes: to the ``Site``, for the next layer, such as its ``width``
    :param source: of any rows that it reads
    :param inner: the twins of any layers within it. Their addresses are put in its struct's ``layers``
    :param absorbs: given the next layer's twin, whether this one has taken on its work
    """

    struct: Struct
    forward: Callable[..., np.ndarray]
    backward: Callable[..., np.ndarray]
    changes: Mapping[str, Any] = {}
    source: RowSource | None = None
    inner: Sequence["Twin"] = ()
    absorbs: Callable[["Twin"], bool] = lambda following: False
