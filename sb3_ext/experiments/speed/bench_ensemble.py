"""The ensemble's gradient steps beside those of a plain torch loop over its members."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_ext.agents.registry import make_quietly
from sb3_ext.experiments.speed.bench_agents import Transition, sample_transitions, warm_up
from sb3_ext.experiments.speed.timing import Choice, Comparison, Work, compare, everything

# The published update, which the peer also computes.
SETTINGS: dict[str, Any] = {
    "bounded": False,
    "n_members": 20,
    "prior_scale": 5.0,
    "batch_size": 128,
    "train_freq": 1,
    "target_update_interval": 4,
    "double_q": False,
    "recent_fraction": 0.0,
    "distinct_fraction": 1.0,
    "input_scale": 0.5,
    "loop_penalty": 0.0,
    "policy_kwargs": {"net_arch": [50, 50], "optimizer_kwargs": {"eps": 2e-4}},
}
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "DeepSea 20": ("DeepSea-v0", {"size": 20}),
    "DeepSea 50": ("DeepSea-v0", {"size": 50}),
    "swing-up": ("CartPoleSwingUp-v0", {}),
}


def measure(seconds: float, is_chosen: Choice = everything) -> list[Comparison]:
    """Run each side of each comparison for about ``seconds``."""
    comparisons = []
    for task in TASKS:
        if is_chosen(name := f"bsp's update, {task}"):
            model, data = build_ensemble(task)
            ours, theirs = updating(model), MemberLoop(model, data).work
            comparisons.append(compare(name, "torch loop over members", "updates", ours, theirs, seconds))
    return comparisons


def build_ensemble(task: str) -> tuple[Any, list[Transition]]:
    """``bsp`` with the published update, at the benchmark's sizes and warmed up, and its transitions."""
    env_id, arguments = TASKS[task]
    model = make_quietly("bsp", gym.make(env_id, **arguments), seed=0, device="cpu", **SETTINGS)
    data = sample_transitions(gym.make(env_id, **arguments))
    warm_up(model, data)
    return model, data


def updates_per_copy(model: Any) -> int:
    """How many gradient steps the model takes for each copy to its target network."""
    return max(round(model.target_update_interval * model.gradient_steps / model.train_freq.frequency), 1)


def updating(model: Any) -> Work:
    """Gradient steps and target copies as ``learn`` makes them, without acting."""

    def work() -> int:
        rounds = updates_per_copy(model)
        for _ in range(rounds):
            for _ in range(model.train_freq.frequency):
                model._on_step()  # where SB3's DQN copies to its target
            model.train(model.gradient_steps, model.batch_size)
        return rounds * model.gradient_steps

    return work


class MemberLoop:
    """The obvious way to write ``model``'s update: a network, target, prior and Adam for each member."""

    def __init__(self, model: Any, data: list[Transition]) -> None:
        self._model, self._updates = model, 0
        observations, actions, rewards, reached, ended, _ = (
            th.from_numpy(np.array(column)) for column in zip(*data, strict=True)
        )
        masks = (th.rand(len(data), model.n_members) < model.mask_prob).float()
        discounts = model.gamma * (1 - ended.float())
        self._replay = (
            observations.flatten(1),
            actions,
            rewards.float(),
            reached.flatten(1),
            discounts,
            masks,
        )

        def network() -> nn.Module:
            sizes = observations[0].numel(), int(model.action_space.n)
            return nn.Sequential(*create_mlp(*sizes, model.policy.net_arch, model.policy.activation_fn))

        self.networks = [network() for _ in range(model.n_members)]
        self.priors = [network() for _ in range(model.n_members)]
        self.targets = copy.deepcopy(self.networks)
        adam = {name: model.policy.optimizer.param_groups[0][name] for name in ("lr", "betas", "eps")}
        self._optimisers = [th.optim.Adam(member.parameters(), **adam) for member in self.networks]

    def work(self) -> int:
        """One gradient step for every member, on one batch."""
        model = self._model
        rows = th.randint(len(self._replay[0]), (model.batch_size,))
        observations, actions, rewards, reached, discounts, masks = (column[rows] for column in self._replay)
        members = zip(self.networks, self.targets, self.priors, self._optimisers, masks.T, strict=True)
        for network, target, prior, optimiser, mask in members:
            with th.no_grad():
                offsets = model.prior_scale * prior(observations)
                wanted = rewards + discounts * (target(reached) + model.prior_scale * prior(reached)).amax(1)
            values = (network(observations) + offsets).gather(1, actions[:, None]).squeeze(1)
            loss = (mask * (values - wanted).square()).mean()
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), model.max_grad_norm)
            optimiser.step()
        self._updates += 1
        if self._updates % updates_per_copy(model) == 0:
            for network, target in zip(self.networks, self.targets, strict=True):
                target.load_state_dict(network.state_dict())
        return 1
