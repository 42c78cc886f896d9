"""Gradient features: phi(s, a) is the gradient of a network's output a with respect to its parameters."""

from collections import Counter
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch as th
from torch import nn
from torch.func import functional_call, jacrev, vmap
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map

from sb3_ext.networks.layers.linear import InputLinear
from sb3_ext.networks.modules import copy_of, has_hooks
from sb3_ext.observations.inputs import Inputs

# A batch is worked through in pieces whose features and temporaries hold about this many floats.
MAX_CHUNK_FLOATS = 2**24


class Block(NamedTuple):
    """One layer's part of phi: the outer product of ``inputs[b]`` and ``signals[b, a]``.

    For a linear layer these are its input (and a 1 for the bias) and its back-propagated signal.
    A gradient with no such form is held whole in ``signals``, beside an input of 1.
    """

    inputs: th.Tensor  # (batch, I)
    signals: th.Tensor  # (batch, actions, O)


class Features(NamedTuple):
    """phi for a batch, shaped (batch, actions, P), held as factors and never multiplied out."""

    blocks: list[Block]

    def dense(self) -> th.Tensor:
        """phi itself. Each method below is a product with it."""
        return th.cat([(x[:, None, :, None] * s[:, :, None, :]).flatten(2) for x, s in self.blocks], dim=2)

    def times(self, matrix: th.Tensor) -> th.Tensor:
        """phi @ matrix, from (P, k) to (batch, actions, k)."""
        parts = [s @ (x @ rows).reshape(len(x), s.shape[2], -1) for (x, s), rows in self._split(matrix)]
        return sum(parts[1:], parts[0])

    def add_to(self, matrix: th.Tensor, weights: th.Tensor) -> None:
        """matrix += phi' weights, in place, for weights of shape (batch, actions, k)."""
        for (x, s), rows in self._split(matrix):
            rows.addmm_(x.T, (s.mT @ weights).reshape(len(x), -1))

    def gram(self, other: "Features") -> th.Tensor:
        """phi other', shaped (batch * actions, other's batch * actions)."""
        parts = []
        for (x, s), (y, t) in zip(self.blocks, other.blocks, strict=True):
            signals = s.reshape(-1, s.shape[2]) @ t.reshape(-1, t.shape[2]).T
            inputs = (x @ y.T)[:, None, :, None]
            parts.append((signals.reshape(*s.shape[:2], *t.shape[:2]) * inputs).reshape(signals.shape))
        return sum(parts[1:], parts[0])

    def unit_length(self) -> "Features":
        """phi / |phi|."""
        squares: Any = sum(((x * x).sum(1)[:, None] * (s * s).sum(2) for x, s in self.blocks), start=1e-20)
        factor = (squares**-0.5)[:, :, None]
        return Features([Block(x, s * factor) for x, s in self.blocks])

    def arrays(self, *matrices: th.Tensor) -> Iterator[list[np.ndarray]]:
        """Each block's inputs and signals, then views of its rows of each matrix: (in, out, ...)."""
        start, arrays = 0, [matrix.numpy() for matrix in matrices]
        for x, s in self.blocks:
            end = start + x.shape[1] * s.shape[2]
            views = (array[start:end].reshape(x.shape[1], s.shape[2], *array.shape[1:]) for array in arrays)
            yield [x.contiguous().numpy(force=True), s.contiguous().numpy(force=True), *views]
            start = end

    def _split(self, matrix: th.Tensor) -> Iterator[tuple[Block, th.Tensor]]:
        start = 0
        for block in self.blocks:
            n_inputs = block.inputs.shape[1]
            end = start + n_inputs * block.signals.shape[2]
            yield block, matrix[start:end].reshape(n_inputs, -1)
            start = end


def autodiff_gradients(network: nn.Module, names: list[str], inputs: Inputs) -> th.Tensor:
    """The plain definition, by ``torch.func``: (batch, actions, size of the named parameters)."""

    def outputs(parameters: dict[str, th.Tensor], row: Inputs) -> th.Tensor:
        return functional_call(network, parameters, (tree_map(lambda t: t.unsqueeze(0), row),))[0]

    parameters = {name: network.get_parameter(name).detach() for name in names}
    gradients = vmap(jacrev(outputs), in_dims=(None, 0))(parameters, inputs)
    return th.cat([gradients[name].reshape(*gradients[name].shape[:2], -1) for name in names], dim=2)


@th.enable_grad()
def looped_gradients(network: nn.Module, names: list[str], inputs: Inputs) -> th.Tensor:
    """The same, one output of one row at a time, for a network that ``vmap`` cannot follow."""
    parameters = {name: network.get_parameter(name).detach().requires_grad_() for name in names}

    def gradient(output: th.Tensor) -> th.Tensor:
        parts = th.autograd.grad(output, [*parameters.values()], retain_graph=True, materialize_grads=True)
        return th.cat([part.flatten() for part in parts])

    rows = (tree_map(itemgetter(slice(i, i + 1)), inputs) for i in range(len(tree_leaves(inputs)[0])))
    outputs = (functional_call(network, parameters, (row,))[0] for row in rows)
    return th.stack([th.stack(list(map(gradient, own))) for own in outputs])


class GradientFeatures(nn.Module):
    """Computes ``Features`` on its own copy of a network, whose output is (batch, actions).

    Linear and convolutional layers take a fast path; any others go through ``torch.func``.

    :param example: a batch of one, to see how the network uses its layers
    """

    def __init__(self, network: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.network = copy_of(network).eval()
        self.layers = _plain_layers(self.network, example)
        covered = {id(p) for layer in self.layers for p in layer.parameters()}
        named = self.network.named_parameters()
        self._other_names = [name for name, p in named if p.requires_grad and id(p) not in covered]
        if not self.layers and not self._other_names:
            raise ValueError("gradient features need a network with trainable parameters")
        trained = [name for name, p in self.network.named_parameters() if p.requires_grad]
        self.network.requires_grad_(False)
        self._copied = list(zip(_tensor_places(self.network), _tensor_places(network), strict=True))
        self.mlp = [] if self._other_names else _final_mlp(self.network, self.layers)
        self._differentiate = autodiff_gradients
        try:
            blocks = self(example).blocks
        except RuntimeError:  # such as a recurrent layer, or a branch on a value
            self.layers, self._other_names, self._differentiate = [], trained, looped_gradients
            blocks = self(example).blocks
        self.size = sum(x.shape[1] * s.shape[2] for x, s in blocks)
        self.first_block = blocks[0].inputs.shape[1], blocks[0].signals.shape[2]
        self.n_actions: int = blocks[0].signals.shape[1]
        self.floats_per_row = sum(x.numel() + s.numel() for x, s in blocks)
        patches = sum(x.numel() for x in tree_leaves(example)) * 16
        self._chunk_rows = max(MAX_CHUNK_FLOATS // (2 * self.floats_per_row + patches), 1)

    def train(self, mode: bool = True) -> Self:
        return self  # dropout or batch statistics would make phi depend on more than (s, a)

    @th.no_grad()
    def refresh(self) -> None:
        """Copy the source network's present weights."""
        for (mine, name), (theirs, other) in self._copied:
            mine[name].copy_(theirs[other])

    def chunks(self, inputs: Inputs) -> Iterator[Inputs]:
        """``inputs`` in pieces whose features fit in bounded memory."""
        length = len(tree_leaves(inputs)[0])
        if length <= self._chunk_rows:
            yield inputs
            return
        for start in range(0, length, self._chunk_rows):
            yield tree_map(lambda t, start=start: t[start : start + self._chunk_rows], inputs)

    def forward(self, inputs: Inputs, actions: th.Tensor | None = None) -> Features:
        """phi of every action, or of only the given one for each row (an action axis of length 1)."""
        if self.mlp and self.mlp[0].weight.is_cpu:
            return Features(self._mlp_blocks(inputs, actions))
        blocks = self._fast_blocks(inputs, actions) if self.layers else []
        if self._other_names:
            gradients = self._differentiate(self.network, self._other_names, inputs)
            if actions is not None:
                gradients = gradients.take_along_dim(actions[:, None, None], dim=1)
            blocks.append(_whole(gradients))
        return Features(blocks)

    @th.no_grad()
    def _mlp_blocks(self, inputs: Inputs, actions: th.Tensor | None) -> list[Block]:
        """The same by hand and in NumPy, since on a few rows torch's bookkeeping takes most of the time."""
        scaler, extractor, *_ = cast(nn.Sequential, self.network)
        x, seen, weights = extractor(scaler(inputs)).numpy(), [], []
        for layer in self.mlp:
            weight, bias = layer.weight.numpy(), layer.bias
            weights.append(weight.T if isinstance(layer, InputLinear) else weight)
            seen.append(x if bias is None else np.concatenate([x, np.ones((len(x), 1), x.dtype)], 1))
            x = np.maximum(x @ weights[-1].T + (0 if bias is None else bias.numpy()), 0)
        columns = np.eye(x.shape[1], dtype=x.dtype)
        signals = [columns[None].repeat(len(x), 0) if actions is None else columns[actions.numpy(), None]]
        for weight, x in zip(weights[:0:-1], seen[:0:-1], strict=True):
            signals.insert(0, (signals[0] @ weight) * (x[:, None, : weight.shape[1]] > 0))
        return [Block(th.from_numpy(x), th.from_numpy(s)) for x, s in zip(seen, signals, strict=True)]

    def _fast_blocks(self, inputs: Inputs, actions: th.Tensor | None) -> list[Block]:
        seen: dict[nn.Module, tuple[th.Tensor, th.Tensor]] = {}

        def record(layer: nn.Module, arguments: tuple[th.Tensor], output: th.Tensor) -> th.Tensor:
            seen[layer] = arguments[0].detach(), output.requires_grad_()
            return output.clone()  # an in-place activation must not overwrite what was recorded

        with th.enable_grad():
            values = _run_with_hook(self.network, self.layers, record, inputs)
            if actions is not None:
                values = values.gather(1, actions[:, None])
            # Rows do not interact, so the gradient of a column's sum holds each row's own signal.
            outputs = [seen[layer][1] for layer in self.layers]
            columns = th.eye(values.shape[1], dtype=values.dtype, device=values.device)
            signals = th.autograd.grad(
                values.sum(0), outputs, columns, is_grads_batched=True, allow_unused=True
            )
        blocks = []
        for layer, output, signal in zip(self.layers, outputs, signals, strict=True):
            by_action = output.new_zeros(len(columns), *output.shape) if signal is None else signal
            blocks.append(_block(layer, seen[layer][0], by_action.transpose(0, 1).contiguous()))
        return blocks


def _block(layer: Any, inputs: th.Tensor, signals: th.Tensor) -> Block:
    if isinstance(layer, nn.Linear | InputLinear):
        return Block(inputs if layer.bias is None else F.pad(inputs, (0, 1), value=1.0), signals)
    # A convolution is a linear layer on each patch, and its gradient is the sum over the patches.
    patches = F.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
    if layer.bias is not None:
        patches = F.pad(patches, (0, 0, 0, 1), value=1.0)
    gradients = signals.flatten(3).flatten(1, 2) @ patches.transpose(1, 2)
    return _whole(gradients.view(*signals.shape[:2], -1))


def _whole(gradients: th.Tensor) -> Block:
    return Block(gradients.new_ones(len(gradients), 1), gradients)


def _tensor_places(network: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where each parameter and buffer is held. The tensor there may be replaced, as by ``to``."""
    kinds = {"_parameters": network.named_parameters(), "_buffers": network.named_buffers()}
    paths = [(kind, *name.rpartition(".")) for kind, tensors in kinds.items() for name, _ in tensors]
    return [(getattr(network.get_submodule(owner), kind), name) for kind, owner, _, name in paths]


def _final_mlp(network: nn.Module, layers: list[nn.Module]) -> list[Any]:
    """``layers``, if the network is a scaler, an extractor, and then just those with ReLUs between them."""
    if type(network) is not nn.Sequential or len(network) < 3 or len(network) % 2 == 0:
        return []
    _, _, *head = network
    is_mlp = head[::2] == layers and all(type(layer) is nn.ReLU for layer in head[1::2])
    is_plain = not any(isinstance(part, nn.Conv2d) or has_hooks(part) for part in (network, *head))
    return layers if is_mlp and is_plain else []


def _run_with_hook(network: nn.Module, layers: list[nn.Module], hook: Any, inputs: Inputs) -> th.Tensor:
    handles = [layer.register_forward_hook(hook) for layer in layers]
    try:
        return network(inputs)
    finally:
        for handle in handles:
            handle.remove()


def _plain_layers(network: nn.Module, example: Inputs) -> list[nn.Module]:
    """The layers that the fast path is right for: ordinary, unshared, and used once on each row."""
    owners = Counter(id(p) for module in network.modules() for p in module.parameters(recurse=False))
    shapes: dict[nn.Module, list[th.Size]] = {}

    def record(layer: nn.Module, arguments: tuple[th.Tensor], output: th.Tensor) -> None:
        shapes.setdefault(layer, []).append(arguments[0].shape)

    def is_plain(layer: Any, uses: list[th.Size]) -> bool:
        owned = all(p.requires_grad and owners[id(p)] == 1 for p in layer.parameters())
        if not (owned and isinstance(layer.weight, nn.Parameter) and len(uses) == 1 and uses[0][0] == 1):
            return False
        if isinstance(layer, nn.Linear | InputLinear):
            return len(uses[0]) == 2
        zero_padded = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        return len(uses[0]) == 4 and layer.groups == 1 and zero_padded

    candidates = [layer for layer in network.modules() if type(layer) in (nn.Linear, InputLinear, nn.Conv2d)]
    _run_with_hook(network, candidates, record, example)
    return [layer for layer, uses in shapes.items() if is_plain(layer, uses)]
