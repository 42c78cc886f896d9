"""The Q-network, with an axis for the members of an ensemble."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import QNetwork
from torch import nn

from sb3_ext.networks.extractors import GridExtractor, is_shipped
from sb3_ext.networks.heads.coupled import CoupledHead
from sb3_ext.networks.layers.linear import FanOutLinear, HurriedLinear, InputLinear, StackedLinear
from sb3_ext.networks.layers.recurrence import Recurrence
from sb3_ext.networks.layers.stacked import StackedModule
from sb3_ext.networks.memory import Memory, size_for
from sb3_ext.networks.modules import has_hooks
from sb3_ext.observations.inputs import Inputs
from sb3_ext.storage.capacity import check_memory


class EnsembleQNetwork(QNetwork):
    """Q_k = f_k + prior_scale p_k for each member k, as one batched computation.

    One member with no scaler and no prior is stock DQN's network, with the same parameter names.

    :param layer_norm: normalise before each activation, with no affine part
    :param two_values: as one of two values, it starts at zero, and its first layer is an ``InputLinear``
    :param hurried: add a second output layer, ``hurried``, if there is a hidden layer for it to share
    :param make_core: given the number of features, it makes what stands between them and the MLP
    :param head: reads the last layer, if its outputs are not simply the actions'
    :param copies: of each parameter, that training will hold in all. It refuses to outgrow the memory
    """

    action_space: spaces.Discrete

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        make_extractor: Callable[[], BaseFeaturesExtractor],
        net_arch: list[int],
        activation_fn: type[nn.Module],
        normalize_images: bool,
        n_members: int,
        layer_norm: bool = False,
        two_values: bool = False,
        hurried: bool = False,
        make_core: Callable[[int], Any] | None = None,
        head: CoupledHead | None = None,
        copies: int = 1,
    ) -> None:
        extractor: Any = make_extractor()
        BasePolicy.__init__(
            self,
            observation_space,
            action_space,
            features_extractor=extractor,
            normalize_images=normalize_images,
        )
        self.net_arch, self.activation_fn, self.n_members = net_arch, activation_fn, n_members
        self.features_dim = extractor.features_dim
        self.core: Any = make_core and make_core(self.features_dim)
        self.memory_size = size_for(self.core) if self.core else 0
        # A learnt core is the first hidden layer.
        self.has_learnt_core = isinstance(self.core, Recurrence)
        widths = net_arch[1:] if self.has_learnt_core and net_arch[1:] else net_arch
        n_inputs = self.core.out_features if self.core else self.features_dim
        self.width = head.width if head else int(action_space.n)
        sizes = list(pairwise([n_inputs, *widths, self.width]))
        count = n_members * sum([*(p.numel() for p in extractor.parameters()), *(a * b for a, b in sizes)])
        remedy = "use smaller observations, a narrower net_arch or fewer members"
        check_memory(f"training a network of {count:,} parameters", 4 * count * copies, remedy)
        # Members share no weights, so an extractor that has any is repeated, unless they share a core.
        is_stacked = n_members > 1 and not self.has_learnt_core and any(True for _ in extractor.parameters())
        if is_stacked and isinstance(extractor, GridExtractor):
            raise ValueError("with bounded=False, an ensemble's members cannot each have a GridExtractor")
        if is_stacked:
            members = [extractor, *(make_extractor() for _ in range(n_members - 1))]
            extractor = StackedModule(members, at_once=is_shipped(type(extractor)))
        self.features_extractor = extractor
        layers: list[nn.Module] = []
        for n_in, n_out in sizes:
            stacked = StackedLinear if layers or is_stacked else FanOutLinear
            single = InputLinear if (two_values or self.core) and not layers else nn.Linear
            if layers:
                layers += [nn.LayerNorm(n_in, elementwise_affine=False)] * layer_norm + [activation_fn()]
            layers.append(single(n_in, n_out) if n_members == 1 else stacked(n_members, n_in, n_out))
        self.q_net = nn.Sequential(*layers)
        self.hurried = HurriedLinear(*sizes[-1]) if hurried and net_arch else None
        self.head: Any = head
        self.layer_norm = layer_norm
        if two_values:
            self.scale_output(0)
        self.scaler: Any = nn.Identity()
        self.prior: EnsembleQNetwork | None = None
        self.prior_scale = 0.0

    @property
    def n_estimates(self) -> int:
        return self.n_members + (self.hurried is not None)

    def forward(
        self, obs: PyTorchObs, memory: th.Tensor | None = None, hurried: bool | None = None
    ) -> th.Tensor:
        """The members' mean, or else the ``hurried`` estimate, shaped (batch, actions).

        By default it is the one that ``predict`` follows without a state, so that an export agrees with that.
        """
        return self.by_output(self.step(obs, memory, hurried)[0][:, None])[:, 0]

    def step(self, obs: PyTorchObs, memory: th.Tensor | None, hurried: bool | None) -> tuple[th.Tensor, Any]:
        """``forward`` before any ``head`` has read it, and any new carry."""
        inputs = preprocess_obs(obs, self.observation_space, self.normalize_images)
        hidden, carry = self.recur(inputs, memory)
        if self.hurried is None or hurried is False:
            return self._members(hidden, inputs, memory).mean(1), carry
        plain, other = self._estimates(hidden, inputs, memory).unbind(1)
        return other if hurried else th.where(self.hurried.is_chosen, other, plain), carry

    def member_values(self, inputs: Inputs, memory: th.Tensor | None = None) -> th.Tensor:
        """Q of preprocessed observations, shaped (batch, members, actions). No ``memory`` is an empty one."""
        return self.by_output(self._members(self.recur(inputs, memory)[0], inputs, memory))

    def by_output(self, values: th.Tensor, legal: th.Tensor | None = None) -> th.Tensor:
        """From (batch, estimates, ``width``) to a column for each of the layout's outputs."""
        return values if self.head is None else self.head.by_output(values, legal)

    def estimates(self, inputs: Inputs, memory: th.Tensor | None = None) -> th.Tensor:
        """All that is trained: each member's last layer, and after them any hurried estimate's."""
        return self._estimates(self.recur(inputs, memory)[0], inputs, memory)

    def recur(self, inputs: Inputs, memory: th.Tensor | None) -> tuple[th.Tensor, Any]:
        """The encoder and any core: the MLP's inputs, and the new carry or None."""
        core, features = self.core, self.features(inputs)
        if core is None:
            return features, None
        rows = features.new_zeros(features.shape[-2], self.memory_size - 1) if memory is None else memory
        return core(features, Memory.of(rows, core), inputs)

    def _members(self, hidden: th.Tensor, inputs: Inputs, memory: th.Tensor | None) -> th.Tensor:
        values = self.q_net(hidden)
        values = values.unsqueeze(1) if self.n_members == 1 else values.transpose(0, 1)
        if self.prior is None:
            return values
        return values + self.prior_scale * self.prior.member_values(inputs, memory)

    def _estimates(self, hidden: th.Tensor, inputs: Inputs, memory: th.Tensor | None) -> th.Tensor:
        if self.hurried is None:
            return self._members(hidden, inputs, memory)
        if not self.shares_trunk():
            plain = self._members(hidden, inputs, memory)
            return th.cat([plain, plain.detach()], dim=1)
        *trunk, last = self.q_net
        for layer in trunk:
            hidden = layer(hidden)
        return th.stack([last(hidden), self.hurried(hidden)], dim=1)

    def core_without_past(self) -> nn.Module:
        """From the features to the MLP's inputs, as if nothing were carried. It shares the weights."""
        core = self.core
        if not self.has_learnt_core:
            return nn.ZeroPad1d((0, core.out_features - self.features_dim))
        return nn.Sequential(
            nn.ZeroPad1d((0, 2 * core.n_actions)), *core.hidden, nn.ZeroPad1d((0, core.carry_size))
        )

    def shares_trunk(self) -> bool:
        """Whether ``hurried`` still fits beside the last layer, which a user may replace or hook."""
        layers: Any = self.q_net
        is_plain = self.hurried is not None and type(layers) is nn.Sequential and not has_hooks(layers)
        return (
            is_plain
            and type(layers[-1]) is nn.Linear
            and layers[-1].in_features == self.net_arch[-1]
            and layers[-1].bias is not None
        )

    def features(self, inputs: Inputs) -> th.Tensor:
        """What the encoder gives."""
        if isinstance(self.features_extractor, GridExtractor):
            return self.features_extractor(self.scaler(inputs), inputs)
        return self.features_extractor(self.scaler(inputs))

    @th.no_grad()
    def scale_output(self, factor: float) -> None:
        """Multiply f by ``factor``."""
        for parameter in [*self.q_net[-1].parameters(), *(self.hurried.parameters() if self.hurried else ())]:
            axis = -1 if isinstance(self.q_net[-1], InputLinear) else 0
            (parameter.narrow(axis, 0, self.head.n_scores) if self.head else parameter).mul_(factor)
        if self.head:
            self.head.weight.mul_(factor)

    @th.no_grad()
    def scale_inputs(self, factor: float) -> None:
        """Multiply the weights that read the observation by ``factor``, unless they are frozen.

        They are a grid's filters, and some of the first linear layer's. Those that read a memory are spared,
        since what they are for may take long to learn.
        """
        first, extractor = (
            self.core.hidden[0] if self.has_learnt_core else self.q_net[0],
            self.features_extractor,
        )
        weight, axis = next(first.parameters()), -1 if isinstance(first, nn.Linear | StackedLinear) else 0
        if weight.requires_grad:
            count = extractor.n_inputs if isinstance(extractor, GridExtractor) else self.features_dim
            weight.narrow(axis, 0, min(count, weight.shape[axis])).mul_(factor)
        for weight in extractor.parameters() if isinstance(extractor, GridExtractor) else ():
            if weight.requires_grad:
                weight.mul_(factor)

    @th.no_grad()
    def scale_memory(self, factor: float) -> None:
        """Likewise for the weights that read a learnt core's carry, the last action and the tries."""
        core = self.core
        for layer, count in (self.q_net[0], core.carry_size), (core.hidden[0], 2 * core.n_actions):
            if isinstance(layer, InputLinear) and layer.weight.requires_grad:
                layer.weight[-count:].mul_(factor)

    @th.no_grad()
    def scale_gating(self, factor: float) -> None:
        """Likewise for those that give its gates and candidates."""
        if self.core.gating.weight.requires_grad:
            self.core.gating.weight.mul_(factor)

    @property
    def is_blank(self) -> bool:
        """Whether the first output's bias is still the zero at which one of two values starts."""
        return not [*self.q_net.parameters()][-1].flatten()[0]

    @property
    def n_apart(self) -> int:
        """How many members' gradients are clipped each by itself. Those that share a core are as one."""
        return 1 if self.has_learnt_core else self.n_members

    def trained_parameters(self) -> list[nn.Parameter]:
        """The parameters of f, without the prior's."""
        own = [
            p
            for part in (self.features_extractor, self.core, self.head, self.q_net)
            if part is not None
            for p in part.parameters()
        ]
        if self.hurried is None:
            return own
        # Saved optimisers hold their state in this order.
        weight, bias = self.hurried.parameters()
        return [*own[:-1], weight, own[-1], bias]

    def describe(self) -> str:
        """Its layers' kinds and sizes."""
        return f"{self.features_extractor}{self.core}{self.q_net}{[p.shape for p in self.q_net.parameters()]}"

    def _get_constructor_parameters(self) -> dict[str, Any]:
        raise NotImplementedError("save the policy or the model: a Q-network cannot be saved alone")


class Networks(NamedTuple):
    """What one value learns with.

    :param target: without one, the online network gives its own targets
    :param average: of the online network's recent weights
    """

    online: EnsembleQNetwork
    target: EnsembleQNetwork | None
    average: EnsembleQNetwork | None
    optimizer: th.optim.Optimizer

    @property
    def copies(self) -> list[EnsembleQNetwork]:
        return [network for network in self[:3] if network is not None]

    def parts(self) -> list[Any]:
        """The optimiser, and every module and parameter."""
        return [
            self.optimizer,
            *(part for net in self.copies for part in (*net.modules(), *net.parameters())),
        ]
