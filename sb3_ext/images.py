"""Which axis of an image holds its channels."""

import warnings
from typing import Any

# Grey, colour or a stack of four.
FEW_CHANNELS = 4


def has_channels_last(space: Any, owner: str) -> bool:
    """The channels are the end that has few, or else the end that is least like the middle axis.

    A space can settle it with an attribute ``channels_first``, as the adapters' do.

    :param owner: the argument in which a user can give ``channels_last``
    """
    shape: tuple[int, ...] = space.shape or ()
    if len(shape) != 3 or getattr(space, "channels_first", False):
        return False
    first, middle, last = shape
    remedy = f"give channels_last=True or False in {owner}"
    if first == middle == last > 1:
        raise ValueError(f"observations of shape {shape} may have their channels first or last; {remedy}")
    if middle in (first, last):
        return middle not in (last, 1)
    if first == last or min(first, last) <= min(FEW_CHANNELS, middle / 2):
        return last < first
    by_likeness = max(last / middle, middle / last) > max(first / middle, middle / first)
    if by_likeness != (last < first):
        end = "last" if by_likeness else "first"
        message = f"observations of shape {shape} are taken to have their channels {end}; if not, {remedy}"
        warnings.warn(message, stacklevel=2)
    return by_likeness
