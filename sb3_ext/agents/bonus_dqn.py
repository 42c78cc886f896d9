"""The recipe of DQN with an exploration bonus."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.type_aliases import GymEnv
from torch import nn

from gym_hardexplore.checks import check_flag, plain_data, shows_inherited_arguments, without_numpy
from sb3_ext.acting.betas import BetaScheduler
from sb3_ext.acting.plans import Exploring
from sb3_ext.acting.trials import Trials
from sb3_ext.agents.base import BaseDQN
from sb3_ext.agents.config import BETAS, BONUS, NOVELTY, PUBLISHED, TASK, names_read_by
from sb3_ext.agents.loop import Loop
from sb3_ext.bonuses.approx_rnd import ApproxRND
from sb3_ext.bonuses.base import Bonus
from sb3_ext.bonuses.driver import BonusDriver, bonus_class, bonus_options, full_arguments
from sb3_ext.bonuses.e3b import E3B
from sb3_ext.networks.extractors import SmallImageExtractor
from sb3_ext.observations.spaces import LARGE_IMAGE_SIDE, NATURE_CNN_SIDE, has_large_images
from sb3_ext.values.n_step import NStepValue
from sb3_ext.values.novelty import NoveltyValue
from sb3_ext.values.optimism import Optimism
from sb3_ext.values.projected import ProjectedOptimism
from sb3_ext.values.task import TaskValue

# What an agent otherwise adds to its bonus.
ALONE = {
    "loop_penalty": 0.0,
    "first_visits_only": False,
    "focus": False,
    "denoise": False,
    "forced_tries": 0.0,
}
NO_BONUS = {"loop_penalty": 0.0, "distinct_fraction": 0.0, "forced_tries": 0.0, "trial_share": 0.2}
APPROX_RND = {"k": 4, "n_replayed": 1}
# Larger observations cost more to learn from, so they get fewer updates, and are easier to overfit to.
# The decay is a trade: it helps where most inputs are distractions, and costs a little where all matter.
# So are narrower gaps between actions: wide ones hold on to a wrong choice where many states look alike.
MAX_SHORT_OBSERVATION = 256
LONG_OBSERVATIONS = {"train_freq": 2, "input_decay": 0.2, "advantage_coef": 0.5}
# A task that needs memory as well takes many more steps, and has finer things to learn.
LONG_WITH_MEMORY = {"train_freq": 4, "input_decay": 0.03}
LARGE_IMAGES = {"batch_size": 32, "train_freq": 4, "learning_rate": 2.5e-4}


def default_coefficients(bonus: Bonus) -> dict[str, float]:
    if bonus.state_only or bonus.defines("step_reward"):
        return {"reward_coef": 0.001 if isinstance(bonus, E3B) else 0.1}  # E3B's would drown the task at 0.1
    return {"action_coef": 1.0, "bootstrap_coef": 1.0}


@shows_inherited_arguments
class BonusDQN(BaseDQN):
    """DQN with a bonus b, used in up to three places. With two values, Q below is Q_novel.

    It learns Q_task from the rewards and Q_novel from the bonus. It acts on Q_task + beta (Q_novel + b), with
    one beta for each episode. Without a bonus there is only Q_task. ``Config`` describes the other settings.

    :param bonus: ``"approx_rnd"``, ``"rnd"``, ``"count"``, ``"noveld"``, ``"e3b"``, ``"icm"``, a ``Bonus``
        subclass, or None for plain DQN
    :param bonus_kwargs: passed to the bonus
    :param action_coef: act on Q(s, a) + action_coef b(s, a). None is 1, or 0 for a bonus that cannot
        rank actions
    :param bootstrap_coef: the target's max is over Q(s', a') + bootstrap_coef b(s', a'). None as above
    :param reward_coef: learn from r + reward_coef b. None is 0, or 0.1 for a bonus that cannot rank actions
        (0.001 for E3B)
    :param two_values: False is the published algorithms' one Q for both reward and bonus, with one-step
        returns and no advantage learning. Its bonus pays for not ending an episode
    :param bonus_alone: add nothing to the bonus: no ``loop_penalty``, ``first_visits_only``, ``focus``,
        ``denoise`` or ``forced_tries``
    :param scale_with_reward: weigh exploration against the largest reward seen, not against a reward of 1.
        With one value, it multiplies ``action_coef``, ``bootstrap_coef`` and ``loop_penalty`` if above 1
    :param thompson: act on one of approximate RND's k signed errors for a whole episode, not on b
    """

    FAMILY = "BonusDQN"
    OTHER_ARGUMENTS: ClassVar[list[str]] = names_read_by([TASK, BETAS, NOVELTY, BONUS])
    STRUCTURE = ("two_values", "bonus_alone")

    def __init__(
        self,
        policy: Any,
        env: GymEnv | str | None,
        bonus: str | type[Bonus] | None = None,
        bonus_kwargs: dict[str, Any] | None = None,
        action_coef: float | None = None,
        bootstrap_coef: float | None = None,
        reward_coef: float | None = None,
        *,
        two_values: bool = True,
        bonus_alone: bool = False,
        exploit_share: float | None = None,
        scale_with_reward: bool | None = None,
        thompson: bool | None = None,
        **settings: Any,
    ) -> None:
        self.bonus_type, self.bonus_kwargs = bonus, without_numpy(dict(bonus_kwargs or {}))
        self.two_values = check_flag("two_values", two_values)
        self.bonus_alone = check_flag("bonus_alone", bonus_alone)
        if bonus is None and (bonus_kwargs or bonus_alone):
            raise ValueError(
                f"{'bonus_alone' if bonus_alone else 'bonus_kwargs'} was given, but bonus is None"
            )
        if bonus_alone and (added := [name for name in ALONE if settings.get(name)]):
            raise ValueError(f"bonus_alone switches {added[0]} off, so leave one of the two out")
        super().__init__(
            policy,
            env,
            action_coef=action_coef,
            bootstrap_coef=bootstrap_coef,
            reward_coef=reward_coef,
            exploit_share=exploit_share,
            scale_with_reward=scale_with_reward,
            thompson=thompson,
            **settings,
        )

    @property
    def has_novelty(self) -> bool:
        """Whether there is a Q_novel."""
        return self.two_values and self.bonus_type is not None

    def novelty_values(self, observation: Any) -> np.ndarray:
        """Q_novel for one observation or a batch, as ``predict`` takes them: (..., actions)."""
        if not self.has_novelty:
            raise ValueError("this agent has no value of novelty: that needs a bonus, and two_values=True")
        return self._inspect(self.policy.novelty_net.member_values, observation, denoise=True)[..., 0, :]

    def bonus_values(self, observation: Any) -> np.ndarray:
        """b for one observation or a batch, as ``predict`` takes them: (..., actions), or (..., 1).

        Under ``VecNormalize``, give a count bonus the original observation: that is what it counts.
        """
        if self.bonus is None:
            raise ValueError("this agent has no bonus")
        return self._inspect(self.bonus, observation, denoise=True)

    def settings(self) -> dict[str, Any]:
        options = {} if self.bonus is None else bonus_options(type(self.bonus))
        return super().settings() | plain_data(
            {"bonus": self.bonus_type, "bonus_kwargs": options | self.bonus_kwargs}
        )

    def _modes(self) -> dict[str, Any]:
        return {"bonus": None} if self.two_values else {"two_values": False}

    def _readers(self) -> list[str]:
        if not self.two_values:
            return [BONUS]
        return [BONUS, TASK, BETAS, NOVELTY] if self.has_novelty else [BONUS, TASK]

    def _defaults(self) -> dict[str, Any]:
        defaults: dict[str, Any] = {}
        if has_large_images(self.observation_space, LARGE_IMAGE_SIDE if self.two_values else NATURE_CNN_SIDE):
            defaults |= LARGE_IMAGES
        elif spaces.flatdim(self.observation_space) > MAX_SHORT_OBSERVATION:
            defaults |= LONG_OBSERVATIONS | (LONG_WITH_MEMORY if vars(self).get("memory") else {})
        defaults |= NO_BONUS if self.bonus_type is None else ALONE if self.bonus_alone else {}
        return defaults if self.two_values else defaults | PUBLISHED

    def _policy_defaults(self) -> dict[str, Any]:
        if not self.two_values:
            return {}
        defaults = {"smoothed": True, "hurried": True, "optimizer_kwargs": {"eps": 1e-6}}
        return defaults | ({"coarse": True} if has_large_images(self.observation_space) else {})

    def _networks(self) -> dict[str, Any]:
        return {"two_values": self.two_values, "novelty": self.has_novelty}

    def _assemble(self, loop: Loop) -> dict[str, Any]:
        experience, policy, discovery = loop.experience, self.policy, loop.discovery
        bonus = None if self.bonus_type is None else self._make_bonus(loop)
        self.bonus: Any = bonus and bonus.bonus
        self._settle_coefficients()
        kept = {} if bonus is None else {"bonus": self.bonus}
        if not self.two_values:
            one = NStepValue(experience, policy.task_networks, loop.hindsight, bonus)
            loop.assemble(one, bonus=bonus)
            return kept | {"optimism": one}
        task = TaskValue(
            experience, policy.task_networks, discovery, loop.hindsight, favours_rare=bonus is None
        )
        if bonus is None:
            alike = Exploring(self.n_envs, explores=True, surveys=True)
            loop.assemble(
                task, exploring=alike, trials=Trials(experience, alike, loop.progress, task, loop.evidence)
            )
            return {"reward_scale": task.scale}
        scheduler = BetaScheduler(experience, loop.progress, discovery)
        trials = Trials(experience, scheduler.exploring, loop.progress, task, loop.evidence, has_novelty=True)
        novelty = NoveltyValue(experience, policy.novelty_networks, discovery, bonus)
        loop.assemble(task, novelty, bonus, scheduler, trials=trials)
        return kept | {"reward_scale": task.scale, "beta_scheduler": scheduler}

    def _make_bonus(self, loop: Loop) -> Optimism:
        kind, space, layout = bonus_class(self.bonus_type), self.observation_space, self.replay_buffer.layout
        # A bonus that never follows the network gets a plain one, whose gradients are cheap and not zero.
        is_frozen = issubclass(kind, ApproxRND) and self.bonus_kwargs.get("features", "frozen") == "frozen"
        source = self.q_net
        if self.two_values:
            source = self.policy.make_feature_net() if is_frozen else self.policy.novelty_net
        extractor = source.features_extractor
        if type(extractor) is FlattenExtractor:
            extractor = extractor.flatten  # a bonus can recognise torch's own layer
        core = [] if source.core is None else [source.core_without_past()]
        network = nn.Sequential(source.scaler, extractor, *core, *source.q_net)
        suited: dict[str, Any] = dict(APPROX_RND)
        if isinstance(space, spaces.Box):
            suited["convolutional"] = any(isinstance(layer, nn.Conv2d) for layer in network.modules())
        if isinstance(extractor, SmallImageExtractor):
            suited["channels_last"] = extractor.cnn.channels_last
        self.bonus_kwargs = full_arguments(kind, self.bonus_kwargs, suited, space)
        # With a head for each dimension, only a bonus that ranks actions needs them as outputs.
        sees_outputs = (layout.n_heads == 1 and not layout.has_fine) or not (
            kind.state_only or kind.defines("step_reward")
        )
        actions = spaces.Discrete(layout.n_outputs) if sees_outputs else self.action_space
        driver = BonusDriver(
            kind, self.bonus_kwargs, space, actions, loop.experience.reader.example(), network
        )
        optimism = ProjectedOptimism if kind is ApproxRND else Optimism
        return optimism(loop.experience, driver, sees_outputs)

    def _settle_coefficients(self) -> None:
        bonus, config, name = self.bonus, self.config, type(self.bonus).__name__
        for coefficient, default in ({} if bonus is None else default_coefficients(bonus)).items():
            if coefficient not in self._given:
                vars(self)[coefficient] = vars(config)[coefficient] = default
        for coefficient in ("action_coef", "bootstrap_coef", "reward_coef") if bonus is None else ():
            if getattr(config, coefficient):
                raise ValueError(f"{coefficient} is {getattr(config, coefficient)}, but bonus is None")
        if (
            (config.action_coef or config.bootstrap_coef)
            and bonus.defines("step_reward")
            and not bonus.defines("forward")
        ):
            raise ValueError(f"{name} has no forward(), so it can only be a reward: use reward_coef")
        if config.action_coef and bonus.state_only:
            raise ValueError(f"action_coef must be 0 for {name}: a state-only bonus cannot rank actions")
        if config.thompson and not (isinstance(bonus, ApproxRND) and bonus.k):
            raise ValueError('thompson=True needs bonus="approx_rnd", with a finite k')


@shows_inherited_arguments
class ApproxRNDDQN(BonusDQN):
    """``BonusDQN`` with approximate RND, used when acting and in the target's max."""

    def __init__(self, policy: Any, env: Any, bonus: Any = "approx_rnd", *args: Any, **settings: Any) -> None:
        super().__init__(policy, env, bonus, *args, **settings)


@shows_inherited_arguments
class RNDDQN(BonusDQN):
    """``BonusDQN`` with random network distillation, used as a reward."""

    def __init__(self, policy: Any, env: Any, bonus: Any = "rnd", *args: Any, **settings: Any) -> None:
        super().__init__(policy, env, bonus, *args, **settings)
