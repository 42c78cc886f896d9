"""Q-networks with a member axis, and the policies that hold them. Saved models name this module."""

import copy
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn

from gym_hardexplore.checks import check_flag, check_integer
from sb3_ext.agents.extractors import DictExtractor, SmallImageExtractor, StridedExtractor, suits_nature_cnn
from sb3_ext.memory import check_memory
from sb3_ext.networks import (
    FanOutLinear,
    InputLinear,
    Inputs,
    LeakyReLU,
    StackedLinear,
    StackedModule,
    scaler_for,
)

STRIDED_HEAD = 256


class EnsembleQNetwork(QNetwork):
    """Q_k = f_k + prior_scale p_k for each member k, as one batched computation.

    One member with no scaler and no prior is stock DQN's network, with the same parameter names.

    :param layer_norm: normalise before each activation, with no affine part
    :param two_values: as one of two values, it starts at zero, and its first layer is an ``InputLinear``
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
        sizes = list(pairwise([self.features_dim, *net_arch, int(action_space.n)]))
        count = n_members * sum([*(p.numel() for p in extractor.parameters()), *(a * b for a, b in sizes)])
        remedy = "use smaller observations, a narrower net_arch or fewer members"
        check_memory(f"training a network of {count:,} parameters", 4 * count * copies, remedy)
        # Members share no weights, so an extractor that has any is repeated for each.
        is_stacked = n_members > 1 and any(True for _ in extractor.parameters())
        if is_stacked:
            extractor = StackedModule([extractor, *(make_extractor() for _ in range(n_members - 1))])
        self.features_extractor = extractor
        layers: list[nn.Module] = []
        for n_in, n_out in sizes:
            stacked = StackedLinear if layers or is_stacked else FanOutLinear
            single = InputLinear if two_values and not layers else nn.Linear
            if layers:
                layers += [nn.LayerNorm(n_in, elementwise_affine=False)] * layer_norm + [activation_fn()]
            layers.append(single(n_in, n_out) if n_members == 1 else stacked(n_members, n_in, n_out))
        self.q_net = nn.Sequential(*layers)
        self.layer_norm = layer_norm
        if two_values:
            self.scale_output(0)
        self.scaler: Any = nn.Identity()
        self.prior: EnsembleQNetwork | None = None
        self.prior_scale = 0.0
        self._as_built = self._describe()

    def forward(self, obs: PyTorchObs) -> th.Tensor:
        """The members' mean, shaped (batch, actions)."""
        return self.member_values(preprocess_obs(obs, self.observation_space, self.normalize_images)).mean(1)

    def member_values(self, inputs: Inputs) -> th.Tensor:
        """Q of preprocessed observations, shaped (batch, members, actions)."""
        values = self.q_net(self.features(inputs))
        values = values.unsqueeze(1) if self.n_members == 1 else values.transpose(0, 1)
        if self.prior is None:
            return values
        return values + self.prior_scale * self.prior.member_values(inputs)

    def features(self, inputs: Inputs) -> th.Tensor:
        """What the first linear layer takes."""
        return self.features_extractor(self.scaler(inputs))

    @th.no_grad()
    def scale_output(self, factor: float) -> None:
        """Multiply f by ``factor``."""
        for parameter in self.q_net[-1].parameters():
            parameter.mul_(factor)

    @th.no_grad()
    def scale_inputs(self, factor: float) -> None:
        """Multiply the first linear layer's weight by ``factor``, unless it is frozen."""
        weight = next(self.q_net.parameters())
        if weight.requires_grad:
            weight.mul_(factor)

    def trained_parameters(self) -> list[nn.Parameter]:
        """The parameters of f, without the prior's."""
        return [*self.features_extractor.parameters(), *self.q_net.parameters()]

    def is_as_built(self) -> bool:
        """Whether no layer has been added, or replaced by one of another kind or size."""
        return self._describe() == getattr(self, "_as_built", None)

    def _describe(self) -> str:
        return f"{self.features_extractor}{self.q_net}{[p.shape for p in self.q_net.parameters()]}"

    def _get_constructor_parameters(self) -> dict[str, Any]:
        raise NotImplementedError("save the policy or the model: a Q-network cannot be saved alone")


class MlpPolicy(DQNPolicy):
    """``DQNPolicy`` over an ``EnsembleQNetwork``. The agent sets all that it adds but the last two.

    :param n_members: size of the ensemble
    :param prior_scale: weight of the frozen random prior networks; 0 for none
    :param input_scale: see ``InputScaler``; None leaves inputs as they are
    :param two_values: build the networks of an agent with two values. ``q_net`` is then the task's
    :param novelty: add a ``novelty_net`` like it, with its own ``novelty_optimizer``
    :param smoothed: add a ``smoothed_net`` for ``predict``, which the agent keeps at its average weights
    :param layer_norm: LayerNorm before each hidden activation. None is as ``two_values``
    """

    q_net: EnsembleQNetwork
    q_net_target: EnsembleQNetwork
    two_values = novelty = layer_norm = smoothed = False  # for a policy that was pickled whole without them

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        n_members: int = 1,
        prior_scale: float = 0.0,
        input_scale: float | None = None,
        two_values: bool = False,
        novelty: bool = False,
        layer_norm: bool | None = None,
        smoothed: bool = False,
        **kwargs: Any,
    ) -> None:
        self.n_members, self.prior_scale, self.input_scale = n_members, prior_scale, input_scale
        self.two_values, self.novelty, self.smoothed = two_values, novelty, check_flag("smoothed", smoothed)
        self.layer_norm = two_values if layer_norm is None else check_flag("layer_norm", layer_norm)
        for width in kwargs.get("net_arch") or ():
            check_integer("each width in net_arch", width, 1, 2**16)
        extractor = self.default_extractor(observation_space)
        if two_values and extractor is NatureCNN:
            extractor = StridedExtractor
        if kwargs.setdefault("features_extractor_class", extractor) is StridedExtractor:
            kwargs["net_arch"] = [STRIDED_HEAD] if kwargs.get("net_arch") is None else kwargs["net_arch"]
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    @staticmethod
    def default_extractor(observation_space: spaces.Space) -> type[BaseFeaturesExtractor]:
        return FlattenExtractor

    def make_q_net(self) -> EnsembleQNetwork:
        own = {"n_members": self.n_members, "layer_norm": self.layer_norm, "two_values": self.two_values}
        # Weights, target, gradient and Adam's two moments; a prior; Q_novel's four and its bonus's.
        settings: Any = self.net_args | own | {"copies": 5 + bool(self.prior_scale) + 8 * self.novelty}
        return EnsembleQNetwork(make_extractor=self.make_features_extractor, **settings)

    def make_feature_net(self) -> EnsembleQNetwork:
        """A plain network of Q's shape, in which only what follows the extractor counts as trainable."""
        settings: Any = self.net_args
        network = EnsembleQNetwork(make_extractor=self.make_features_extractor, n_members=1, **settings)
        network.scaler = self.q_net.scaler
        network.features_extractor.requires_grad_(False)
        return network.to(self.device)

    def _build(self, lr_schedule: Schedule) -> None:
        self.q_net, self.q_net_target = self.make_q_net(), self.make_q_net()
        self.q_net_target.load_state_dict(self.q_net.state_dict())
        scaler = scaler_for(self.observation_space, self.input_scale)
        prior = self.make_q_net().requires_grad_(False) if self.prior_scale else None
        for network in (self.q_net, self.q_net_target):
            network.scaler, network.prior, network.prior_scale = scaler, prior, self.prior_scale
        if prior is not None:
            prior.scaler = scaler
        self.q_net_target.set_training_mode(False)
        self.restart_smoothing()

        extractor = self.q_net.features_extractor
        flattens = type(extractor) in (FlattenExtractor, DictExtractor) and not list(extractor.parameters())
        self.is_plain_mlp = flattens and self.activation_fn in (nn.ReLU, nn.LeakyReLU, LeakyReLU)
        settings = {"lr": lr_schedule(1), **self.optimizer_kwargs}
        if self.optimizer_class is th.optim.Adam and "foreach" not in settings:
            settings.setdefault("fused", True)
        self.optimizer = self.optimizer_class(self.q_net.trained_parameters(), **settings)
        if self.novelty:
            self.novelty_net = self.make_q_net()
            self.novelty_net.scaler = scaler
            self.novelty_optimizer = self.optimizer_class(self.novelty_net.trained_parameters(), **settings)

    def restart_smoothing(self) -> None:
        """Make any ``smoothed_net`` a copy of the target network as it is now."""
        if self.smoothed:
            shared = self.q_net.scaler, self.q_net.prior
            self.smoothed_net = copy.deepcopy(self.q_net_target, {id(part): part for part in shared})

    @property
    def greedy_net(self) -> EnsembleQNetwork:
        """What ``predict`` is greedy on. Without a ``smoothed_net``, two values use the target network."""
        return self.smoothed_net if self.smoothed else self.q_net_target if self.two_values else self.q_net

    def _predict(self, obs: PyTorchObs, deterministic: bool = True) -> th.Tensor:
        return self.greedy_net._predict(obs, deterministic)

    def set_training_mode(self, mode: bool) -> None:
        # This runs twice a step, and a plain MLP has no layer that cares.
        if not self.is_plain_mlp:
            self.q_net.set_training_mode(mode)
            if self.novelty:
                self.novelty_net.set_training_mode(mode)
            if self.q_net.prior is not None:
                self.q_net.prior.set_training_mode(False)
        vars(self)["training"] = mode  # a module's own __setattr__ is slow

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = ("n_members", "prior_scale", "input_scale", "two_values", "novelty", "layer_norm", "smoothed")
        return super()._get_constructor_parameters() | {name: getattr(self, name) for name in own}


class CnnPolicy(MlpPolicy):
    """Uses ``NatureCNN`` for large uint8 images (``StridedExtractor`` with two values), or a small CNN."""

    @staticmethod
    def default_extractor(observation_space: spaces.Space) -> type[BaseFeaturesExtractor]:
        return NatureCNN if suits_nature_cnn(observation_space) else SmallImageExtractor


class MultiInputPolicy(MlpPolicy):
    """For dictionary observations."""

    @staticmethod
    def default_extractor(observation_space: spaces.Space) -> type[BaseFeaturesExtractor]:
        return DictExtractor if isinstance(observation_space, spaces.Dict) else FlattenExtractor
