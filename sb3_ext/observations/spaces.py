"""What a space holds: whether an agent can take it, whether it is an image, and where its channels are."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

# Grey, colour or a stack of four.
FEW_CHANNELS = 4
# A picture with a side this long is a frame of a video game, and no grid of tiles.
LARGE_IMAGE_SIDE = 64
# Stable-Baselines3's own CNN needs a side this long.
NATURE_CNN_SIDE = 36
LEAST_GRID_SIDE, MAX_GRID_SIDE = 5, 1023
_FLATTENED = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.Dict, spaces.Tuple)


def parts_of(space: spaces.Space) -> dict[Any, Any]:
    """A ``Dict``'s entries by their names, or else the space itself under None."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def category_sizes(space: spaces.Space) -> dict[Any, np.ndarray]:
    """By name, for the parts that networks take one-hot: how many values each entry has."""
    return {
        name: np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec)
        for name, part in parts_of(space).items()
        if isinstance(part, spaces.Discrete | spaces.MultiDiscrete)
    }


def check_observation_space(space: spaces.Space) -> None:
    """Refuse observations that Stable-Baselines3 cannot turn into a network's inputs."""
    parts = parts_of(space).items()
    if not parts:
        raise ValueError("the observation is an empty Dict")
    for name, part in parts:
        if fault := _fault_of(part):
            where = "the observation" if name is None else f"the observation's {name!r}"
            is_lost = name is not None and not isinstance(part, _FLATTENED)
            remedy = "FilterObservation" if is_lost else "FlattenObservation"
            raise ValueError(f"{where} is {fault}; try gymnasium.wrappers.{remedy}")


def _fault_of(space: spaces.Space) -> str:
    kind = type(space).__name__
    if not isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return f"a {kind}, not an array"
    if np.any(getattr(space, "start", 0)):
        return f"a {kind} that is not numbered from 0"
    if isinstance(space, spaces.MultiDiscrete) and len(space.shape) != 1:
        return f"a {kind} with {len(space.shape)} axes, not one"
    if isinstance(space, spaces.Box) and not (space.shape and all(space.shape)):
        return f"a {kind} of shape {space.shape}"
    return ""


def within_bounds(observations: Any, space: Any) -> Any:
    """A batch with each ``Box`` clipped to its bounds."""
    if isinstance(space, spaces.Dict):
        return {name: within_bounds(observations[name], part) for name, part in space.items()}
    return observations.clip(space.low, space.high) if isinstance(space, spaces.Box) else observations


def is_picture(space: Any) -> bool:
    """Whether Stable-Baselines3 takes it for an image, and divides it by 255."""
    is_bytes = isinstance(space, spaces.Box) and len(space.shape) == 3 and space.dtype == np.uint8
    return is_bytes and not space.low.any() and bool((space.high == 255).all())


def has_large_images(space: spaces.Space, side: int = LARGE_IMAGE_SIDE) -> bool:
    """Whether ``space`` is or holds large pictures, with their channels first or last."""
    pictures = filter(is_picture, parts_of(space).values())
    return any(sorted(picture.shape)[1] >= side for picture in pictures)


def is_grid(space: spaces.Space) -> bool:
    """Whether it may be a grid or picture, or a stack of them. Vectors in a stack make no square."""
    shape = space.shape or ()
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box) and 2 <= len(shape) <= 4:
        is_table = len(shape) == 2 and space.dtype.kind == "f" and shape[0] != shape[1]
        return sorted(shape[-3:])[-2] >= LEAST_GRID_SIDE and max(shape) <= MAX_GRID_SIDE and not is_table
    return False


def is_cube(space: spaces.Space) -> bool:
    """Whether nothing tells where its channels are."""
    sides = (space.shape or ())[-3:]
    return len(sides) == 3 and min(sides) == max(sides) > 1 and not hasattr(space, "channels_first")


def grid_axes(space: spaces.Space, channels_last: bool | None, owner: str) -> list[int]:
    """The axes of a grid's rows and columns. Any other holds channels, or a stack of them."""
    n_axes = len(space.shape or ())
    if not 2 <= n_axes <= 4:
        raise ValueError(f'a CNN needs images, got observations of shape {space.shape}; use "MlpPolicy"')
    is_last = n_axes > 2 and (has_channels_last(space, owner) if channels_last is None else channels_last)
    return [n_axes - 2 - is_last, n_axes - 1 - is_last]


def has_channels_last(space: Any, owner: str) -> bool:
    """The channels are the end that has few, or else the end that is least like the middle axis.

    A space can settle it with an attribute ``channels_first``, as the adapters' do.

    :param owner: the argument in which a user can give ``channels_last``
    """
    shape: tuple[int, ...] = (space.shape or ())[-3:]
    if len(shape) != 3:
        return False
    if hasattr(space, "channels_first"):
        return not space.channels_first
    first, middle, last = shape
    remedy = f"give channels_last=True or False in {owner}"
    if is_cube(space):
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


def as_batch(observation: Any, space: Any) -> tuple[Any, bool] | None:
    """A copy with a first axis, and whether it had one. None unless it is numbers of the space's shape."""
    if type(observation) is not dict:
        array, shape = np.array(observation), space.shape
        if array.dtype.kind not in "fiub":
            return None
        if array.shape == shape:
            return array[None], False
        return (array, True) if array.shape[1:] == shape else None
    if observation.keys() != getattr(space, "spaces", {}).keys():
        return None
    parts: dict[str, Any] = {name: as_batch(observation[name], part) for name, part in space.items()}
    if None in parts.values() or len({(len(array), is_batch) for array, is_batch in parts.values()}) > 1:
        return None
    arrays = {name: array for name, (array, _) in parts.items()}
    return arrays, any(is_batch for _, is_batch in parts.values())
