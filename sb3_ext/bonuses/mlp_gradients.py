"""The gradient features of a frozen ReLU network, in NumPy: far quicker than autograd on a small one."""

from typing import Any, Self

import numpy as np
from torch import nn

from sb3_ext.bonuses.gradients import Block, Features
from sb3_ext.networks import InputScaler


class MlpGradients:
    """What ``GradientFeatures`` gives for the network as it is now, on inputs flattened to rows."""

    def __init__(self, scaler: nn.Module, linears: list[Any]) -> None:
        self._scale = scaler.for_rows() if isinstance(scaler, InputScaler) else np.asarray
        # Each is (in + 1, out), with the bias as its last row.
        self._weights = [np.vstack([layer.weight.numpy().T, layer.bias.numpy()]) for layer in linears]

    @classmethod
    def of(cls, network: nn.Module) -> Self | None:
        """None unless the network is a scaler, a flattening, and linear layers with ReLUs between."""
        if type(network) is not nn.Sequential:
            return None
        kinds = [type(layer) for layer in network]
        body = [nn.Flatten, *[nn.Linear, nn.ReLU] * (len(kinds) // 2 - 1), nn.Linear]
        if kinds[0] not in (InputScaler, nn.Identity) or kinds[1:] != body:
            return None
        return cls(network[0], list(network)[2::2])

    def __call__(self, rows: np.ndarray, actions: np.ndarray | None = None) -> Features:
        inputs = [_with_ones(self._scale(rows))]
        for weight in self._weights[:-1]:
            inputs.append(_with_ones(np.maximum(inputs[-1] @ weight, 0)))
        choices = np.eye(self._weights[-1].shape[1], dtype=np.float32)
        signals = [choices[None].repeat(len(rows), 0) if actions is None else choices[actions, None]]
        for weight, hidden in zip(self._weights[:0:-1], inputs[:0:-1], strict=True):
            above = signals[-1]
            below = (above.reshape(-1, above.shape[2]) @ weight[:-1].T).reshape(*above.shape[:2], -1)
            signals.append(below * (hidden[:, None, :-1] > 0))
        return Features(list(map(Block, inputs, reversed(signals))))


def _with_ones(rows: np.ndarray) -> np.ndarray:
    padded = np.empty((len(rows), rows.shape[1] + 1), np.float32)
    padded[:, :-1], padded[:, -1] = rows, 1
    return padded
