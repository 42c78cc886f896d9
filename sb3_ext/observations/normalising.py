"""Following a ``VecNormalize``'s statistics, which change on every step."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.compiled.table import Normalisation
from sb3_ext.observations.spaces import is_picture, parts_of


class Normalising:
    """A copy starts afresh, as its tables do."""

    def __init__(self) -> None:
        self._seen: Any = None
        self._laid_out_for: Any = None
        self._places: dict[str | None, slice] = {}
        self._normalisation: Normalisation | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Normalising, ()

    def has_changed(self, normaliser: VecNormalize | None) -> bool:
        """Since the last call."""
        before, self._seen = self._seen, None
        if normaliser is not None and normaliser.norm_obs:
            moments = [(part.mean.tobytes(), part.var.tobytes()) for part in _statistics(normaliser).values()]
            self._seen = normaliser.clip_obs, normaliser.epsilon, moments
        return self._seen != before

    def for_kernels(self, normaliser: VecNormalize | None, space: spaces.Space) -> Normalisation | None:
        """What it does to a row of inputs, or None if kernels cannot do the same."""
        if normaliser is None or not normaliser.norm_obs or type(normaliser) is not VecNormalize:
            return None
        statistics = _statistics(normaliser)
        if self._laid_out_for != list(statistics):
            self._lay_out(list(statistics), space)
        if (own := self._normalisation) is not None:
            for name, place in self._places.items():
                own.mean[place], own.limit[place] = statistics[name].mean.ravel(), normaliser.clip_obs
                own.variance[place] = statistics[name].var.ravel() + normaliser.epsilon
        return own

    def _lay_out(self, names: list[Any], space: spaces.Space) -> None:
        parts, start = parts_of(space), 0
        self._laid_out_for, self._places = names, {}
        for name in sorted(parts):
            end = start + spaces.flatdim(parts[name])
            if name in names:
                self._places[name] = slice(start, end)
            start = end
        # A table holds float32, and a wider number might lose all that differs from its mean.
        chosen = [parts[name] for name in names]
        fits = all(np.can_cast(part.dtype, np.float32) and not is_picture(part) for part in chosen)
        self._normalisation = Normalisation(start) if fits else None


def _statistics(normaliser: VecNormalize) -> dict[Any, Any]:
    return normaliser.obs_rms if isinstance(normaliser.obs_rms, dict) else {None: normaliser.obs_rms}
