"""A model's settings as attributes, which can be read back and changed while it lives."""

from typing import Any, ClassVar

from stable_baselines3 import DQN
from stable_baselines3.common.utils import LinearSchedule

from gym_hardexplore.checks import check_choice, plain_data
from sb3_ext.agents import building, files
from sb3_ext.agents.config import SETTINGS, Config, names_read_by
from sb3_ext.agents.loop import Loop
from sb3_ext.agents.registry import merged
from sb3_ext.replay.buffer import TransitionBuffer

EPSILONS = ("exploration_initial_eps", "exploration_final_eps", "exploration_fraction")
_WATCHED = frozenset([*SETTINGS, "exploration_schedule", "replay_buffer"])


class LiveSettings(DQN):
    """Checks each change, and passes it on to the ``config`` that the loop's parts read."""

    OTHER_ARGUMENTS: ClassVar[list[str]] = names_read_by([])  # what the constructor's ``settings`` may hold
    STRUCTURE: ClassVar[tuple[str, ...]] = ()  # the recipe's own arguments, which decide its parts
    config: Config
    loop: Loop
    replay_buffer: TransitionBuffer
    policy_defaults: dict[str, Any]
    steps_seen: int  # unlike num_timesteps, no call to learn() resets it
    warmed_up: bool
    _given: set[str]
    _is_learning: bool

    def _readers(self) -> list[str]:
        """The kinds of setting that this agent's parts read."""
        raise NotImplementedError

    def _refresh(self) -> None:
        """Read the structure again: the networks, the optimisers and the buffer."""
        raise NotImplementedError

    def _tune(self) -> None:
        if self.warmed_up:
            self.loop.experience.catch_up()
            self.loop.tune()

    def settings(self) -> dict[str, Any]:
        """Every constructor argument that shapes learning, resolved, in a form that JSON can hold."""
        names = *names_read_by(self._readers()), *self.STRUCTURE
        plain = "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"
        settings = {name: getattr(self, name) for name in (*names, *plain)}
        frequency: Any = self.train_freq
        settings["policy"] = self.policy_class.__name__
        settings["train_freq"] = [frequency.frequency, frequency.unit.value]
        settings["policy_kwargs"] = {
            "net_arch": self.policy.net_arch,
            **merged(self.policy_defaults, self.policy_kwargs),
        }
        return plain_data(settings)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _WATCHED and "loop" in vars(self):
            self._change(name, value)
        else:
            object.__setattr__(self, name, value)

    def _change(self, name: str, value: Any) -> None:
        if name in SETTINGS:
            self._check_names([name])
            if SETTINGS[name]["fixed"] and value != getattr(self, name):
                raise ValueError(f"{name} cannot change once the model is built; give it to the constructor")
            setattr(self.config, name, value)
            value = getattr(self.config, name)
            self._given.add(name)
            for other in building.implied_by([name]).keys() - self._given:
                self._change(other, building.implied_by([name])[other])
        elif name == "replay_buffer":
            files.check_buffer(value, self.replay_buffer)
            self.loop.experience.buffer = value
        vars(self)[name] = value
        if name in EPSILONS:
            vars(self)["exploration_schedule"] = LinearSchedule(*(getattr(self, name) for name in EPSILONS))
        if name in (*EPSILONS, "exploration_schedule"):
            self._restart_epsilon()
        if self._is_learning:
            self._refresh() if name == "replay_buffer" else self._tune()

    def _check_names(self, given: Any) -> None:
        for name in given:
            check_choice(f"{type(self).__name__} argument", name, self.OTHER_ARGUMENTS)
            if name not in names_read_by(self._readers()):
                modes = ", ".join(f"{mode}={value!r}" for mode, value in self._modes().items())
                raise ValueError(f"{name} has no effect with {modes}")

    def _modes(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.STRUCTURE}

    def _restart_epsilon(self) -> None:
        """A schedule spans the budget of its first ``learn``, so carrying on never raises epsilon."""
        self.schedule_start = self.steps_seen
        self.first_budget = self._total_timesteps - self.num_timesteps if self._is_learning else 0
        is_level = getattr(self.exploration_schedule, "end_fraction", None) == 0
        self.exploration_rate = self.exploration_schedule(0.0 if is_level else 1.0)

    def _resume_epsilon(self) -> None:
        """A loaded model carries on with its schedule, unless it was given another."""
        saved = vars(self).get("exploration_schedule")
        schedule = LinearSchedule(*(getattr(self, name) for name in EPSILONS))
        self.exploration_schedule = saved if saved and not isinstance(saved, LinearSchedule) else schedule
        if not self.steps_seen or vars(saved) != vars(self.exploration_schedule):
            self._restart_epsilon()
