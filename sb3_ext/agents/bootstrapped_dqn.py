"""The recipe of bootstrapped ensembles with random priors (Osband et al. 2016, 2018, 2019)."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.type_aliases import GymEnv
from torch import nn

from gym_hardexplore.checks import check_flag, shows_inherited_arguments
from sb3_ext.acting.turns import Turns
from sb3_ext.agents.base import BaseDQN
from sb3_ext.agents.config import AVERAGES, ENSEMBLE, PUBLISHED, TASK, names_read_by
from sb3_ext.agents.loop import Loop
from sb3_ext.networks.layers import LeakyReLU
from sb3_ext.values.ensemble import EnsembleValue
from sb3_ext.values.n_step import NStepValue
from sb3_ext.values.reward_scale import PriorScale
from sb3_ext.values.value import MainValue

DEFAULTS = {
    "n_members": 20,
    "prior_scale": 2.0,
    "tau": 1.0,
    "target_update_interval": 8,
    "exploration_final_eps": 0.0,
    "double_q": True,
    "loop_penalty": 0.4,
    "cut_trace": 0.0,
}
NET_ARCH = [32, 32]
# LayerNorm would make f's own start as large as a prior. Without a prior, that start is all the diversity.
FIRST_OUTPUTS = 0.1
# Without momentum, Adam can skip the weights of inputs that are zero (see adam_step). With this eps its
# steps shrink as the errors do; the target's max would add any jitter up into false optimism.
ADAM_SETTINGS = {"betas": (0.0, 0.999), "eps": 5e-4}
# So few numbers mostly mean a control task, whose steps are so short that one action matters little.
MAX_SHORT_OBSERVATION = 16
SHORT_OBSERVATIONS = {
    "n_members": 10,
    "prior_scale": 0.7,
    "train_freq": 2,
    "recent_fraction": 0.0,
    "n_steps": 16,
    "cut_trace": 0.8,
}
SHORT_OBSERVATION_ADAM = {"eps": 1e-4}


@shows_inherited_arguments
class BootstrappedDQN(BaseDQN):
    """An ensemble Q_k = f_k + prior_scale p_k, whose members take turns to act for an episode.

    ``Config`` describes the other settings. The defaults differ from the
    published agent's for these reasons:

    - The target's max feeds on its own errors wherever states share features. So there is LayerNorm,
      and V(s') is clipped to within 3 units of what the rewards seen allow.
    - A prior must be as large as the values at stake, so values are in units of the largest reward.
    - Small rewards must not outweigh the hope of an unseen one. So while new state-action pairs still turn
      up, a unit is at least 25 ordinary steps' rewards. Until an ending has paid more than any other step,
      it is also at least 1, or 15 if steps cost, though never over 150 of the largest reward.
    - Other members' failures would wipe out a member's optimism, so a sequence's trace stops at an action
      that the member would not take.
    - Where a step can be undone, a member would pace on the spot: hence ``loop_penalty`` and advantages.
    - A pair seen once would wait long for each update, so half of the replay is even over distinct pairs.
    - With plain ReLUs some states switch off every unit and keep their error, so ours (32-32) are leaky.
    - Adam has no momentum and a large ``eps``, so that its steps are sparse and shrink with the errors.
    - There is no mask, which in a deterministic task only hides a rare step from some members.

    :param n_members: size of the ensemble. None is 20
    :param prior_scale: weight of each member's frozen random network p_k, whose outputs are about 0.4 units.
        None is 2
    :param prior_l2: each member's loss gains prior_l2 |weights - its initial weights|^2
    :param mask_prob: chance that a member learns from a transition
    :param reward_noise: standard deviation of the noise that each member sees on each reward
    :param bounded: False is the published learner, with one-step returns and values that can diverge
    :param average_rewards: where one transition has paid different rewards, each member learns from their
        mean plus its own multiple of their standard error. Otherwise lucky draws set the unit and the best
        episodes, and drown a distant reward
    :param train_freq: 2 if an observation has at most 16 numbers. There are then 10 members, ``n_steps``
        is 16, and ``recent_fraction`` is 0
    :param cut_trace: 0, or 0.8 on such short observations.
    :param double_q: it applies only once new state-action pairs have stopped turning up
    :param advantage_coef: on longer observations, half of it applies until some episode has repeated a step
    :param loop_cost: it applies only once some episode has done better than another
    """

    FAMILY = "BootstrappedDQN"
    OTHER_ARGUMENTS: ClassVar[list[str]] = names_read_by([TASK, ENSEMBLE, AVERAGES])
    STRUCTURE = ("bounded",)

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str | None,
        n_members: int | None = None,
        prior_scale: float | None = None,
        prior_l2: float | None = None,
        mask_prob: float | None = None,
        reward_noise: float | None = None,
        *,
        bounded: bool = True,
        **settings: Any,
    ) -> None:
        self.bounded = check_flag("bounded", bounded)
        super().__init__(
            policy,
            env,
            n_members=n_members,
            prior_scale=prior_scale,
            prior_l2=prior_l2,
            mask_prob=mask_prob,
            reward_noise=reward_noise,
            **settings,
        )

    def member_q_values(self, observation: Any) -> np.ndarray:
        """Every member's Q for one observation or a batch: (..., members, actions)."""
        return self._member_returns(observation)

    def q_spread(self, observation: Any) -> np.ndarray:
        """The standard deviation of Q over the members: (..., actions)."""
        return self.member_q_values(observation).std(axis=-2)

    def dump_logs(self) -> None:
        if self.warmed_up and self.replay_buffer.size():
            self.logger.record("exploration/q_spread", self.loop.main.recent_returns().std(1).mean().item())
        super().dump_logs()

    @property
    def _is_short(self) -> bool:
        return spaces.flatdim(self.observation_space) <= MAX_SHORT_OBSERVATION

    def _readers(self) -> list[str]:
        return [ENSEMBLE, TASK, AVERAGES] if self.bounded else [ENSEMBLE]

    def _defaults(self) -> dict[str, Any]:
        own = {"average_rewards": True} if self.bounded else PUBLISHED | {"scale_with_reward": False}
        return DEFAULTS | (SHORT_OBSERVATIONS if self._is_short else {}) | own

    def _policy_defaults(self) -> dict[str, Any]:
        adam = ADAM_SETTINGS | (SHORT_OBSERVATION_ADAM if self._is_short else {})
        steadying = {"layer_norm": True, "smoothed": True} if self.bounded else {}
        return {"net_arch": list(NET_ARCH), "activation_fn": LeakyReLU, "optimizer_kwargs": adam} | steadying

    def _assemble(self, loop: Loop) -> dict[str, Any]:
        experience, actor, policy = loop.experience, loop.actor, self.policy
        experience.interrupts = actor.explores[:] = self.bounded
        main: MainValue
        if self.bounded:
            for network in {policy.q_net, policy.q_net_target, policy.greedy_net}:
                network.scale_output(FIRST_OUTPUTS if self.config.prior_scale else 1.0)
            main = EnsembleValue(experience, policy, actor, loop.discovery, PriorScale(), favours_rare=True)
            main.has_short_steps = self._is_short
            kept: dict[str, Any] = {"reward_scale": main.scale}
        else:
            main, kept = NStepValue(experience, policy, actor, bonus=None), {}
        initial = policy.q_net.trained_parameters() if self.config.prior_l2 else []
        main.anchors = nn.ParameterList(p.detach().clone() for p in initial).requires_grad_(False)
        loop.assemble(main, plan=(turns := Turns(actor)))
        return kept | {"initial_weights": main.anchors, "turns": turns}
