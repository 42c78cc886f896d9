"""Asking the environments which actions are legal."""

import warnings
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.last_observations import TERMINAL_MASK
from sb3_ext.networks.actions import ActionLayout
from sb3_ext.observations import id_of
from sb3_ext.parts import Saved
from sb3_ext.replay.buffer import TransitionBuffer

INFO_KEY = "action_mask"
# Past this many observations, the masks that were seen first are forgotten.
MAX_REMEMBERED = 100_000


class Masks(Saved):
    """Reads ``action_masks()``, or else ``info["action_mask"]``, as legal outputs.

    :ivar seen: by an observation's id, each output that has ever been legal there
    """

    def __init__(self, layout: ActionLayout) -> None:
        self.layout, self.has_method, self.are_given = layout, False, False
        self.seen: dict[int, bytes] = {}

    def begin(self, venv: VecEnv, legal: np.ndarray, was_reset: bool) -> None:
        """A call to ``learn`` starts. Put what each env allows now into ``legal``."""
        self.has_method = venv.has_attr("action_masks")
        infos = venv.unwrapped.reset_infos
        self.are_given = self.has_method or any(INFO_KEY in info for info in infos) or not legal.all()
        if self.has_method or was_reset:
            legal[:] = self._present(venv, infos)

    def follow(
        self, venv: Any, buffer: TransitionBuffer, legal: np.ndarray, dones: Any, infos: list[Any]
    ) -> None:
        """Store the masks of the buffer's newest steps, and put what each env allows next into ``legal``."""
        self.are_given = self.are_given or any(INFO_KEY in info for info in infos)
        if not self.are_given:
            return
        ring, reset_infos = buffer.ring, venv.unwrapped.reset_infos
        indices = ring.newest(len(infos))
        self._note(ring.observations[indices], legal)
        present = self._present(
            venv, [reset_infos[env] if done else infos[env] for env, done in enumerate(dones)]
        )
        reached = present.copy()
        for env in dones.nonzero()[0]:
            own = ring.next_observations.item(indices[env])
            reached[env] = ring.terminations(indices[env]) or self._at_time_limit(infos[env], own, legal[env])
        buffer.mark_legal(legal, reached)
        legal[:] = present

    def for_predict(self, observations: Any, keys: list[bytes], given: Any, legal: np.ndarray) -> None:
        """Fill in ``legal``. Masks that the caller left out are those seen in training."""
        if given is not None:
            legal[:] = self.layout.legal(given, len(keys))
            return
        for row, own in enumerate(map(id_of, keys) if self.seen else ()):
            if own in self.seen:
                legal[row] = self.recall(own)
            else:
                warnings.warn(
                    "this model was trained with action masks, so give predict action_masks", stacklevel=4
                )

    def _present(self, venv: VecEnv, infos: list[dict[str, Any]]) -> np.ndarray:
        masks = venv.env_method("action_masks") if self.has_method else [info.get(INFO_KEY) for info in infos]
        return np.stack(list(map(self._legal, masks)))

    def _at_time_limit(self, info: dict[str, Any], observation: int, before: np.ndarray) -> np.ndarray:
        """What was legal in an episode's last state. A worker process resets before it can be asked."""
        mask = info.get(TERMINAL_MASK if self.has_method else INFO_KEY)
        if mask is not None and np.any(np.hstack(mask)):
            return self._legal(mask)
        return self.recall(observation) if observation in self.seen else before

    def _note(self, observations: np.ndarray, legal: np.ndarray) -> None:
        for own, row in zip(observations.tolist(), legal, strict=True):
            self.seen[own] = (row | self.recall(own) if own in self.seen else row).tobytes()
        if len(self.seen) > MAX_REMEMBERED:
            self.seen = dict(list(self.seen.items())[MAX_REMEMBERED // 10 :])

    def recall(self, observation: int) -> np.ndarray:
        return np.frombuffer(self.seen[observation], bool)

    def _legal(self, mask: Any) -> np.ndarray:
        if mask is None:
            return np.ones(self.layout.n_outputs, bool)
        return self.layout.legal(np.concatenate(mask) if _is_by_dimension(mask) else mask, 1)[0]

    def state_dict(self) -> dict[str, Any]:
        legal = np.frombuffer(b"".join(self.seen.values()), bool).reshape(-1, self.layout.n_outputs)
        return {"observations": th.tensor(list(self.seen), dtype=th.int64), "legal": th.tensor(legal)}

    def load_state_dict(self, state: dict[str, Any], strict: bool = True) -> None:
        rows = map(np.ndarray.tobytes, state["legal"].numpy(force=True))
        self.seen = dict(zip(state["observations"].tolist(), rows, strict=True))


def _is_by_dimension(mask: Any) -> bool:
    """Gymnasium's own form for ``MultiDiscrete`` is a tuple of one mask for each dimension."""
    return isinstance(mask, tuple) and all(np.ndim(part) == 1 for part in mask)
