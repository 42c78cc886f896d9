"""What programs import, and what ``help`` shows them."""

import inspect
import pkgutil

import pytest
from stable_baselines3 import DQN

import sb3_ext
from sb3_ext.experiments.sweeps.planning import changed_defaults


@pytest.mark.parametrize(
    "name",
    [
        *("agents.base:BaseDQN", "agents.registry:AGENTS", "bonuses.base:Bonus", "bonuses.rnd:RND"),
        *("bonuses.predictors:RidgePredictor", "experiments.bench_ensemble:MemberLoop"),
        *("experiments.experiment:load_experiment", "experiments.planning:Planner"),
        *("experiments.bench_agents:Transition", "experiments.timing:compare"),
    ],
)
def test_what_the_first_release_named_still_imports(name):
    assert pkgutil.resolve_name(f"sb3_ext.{name}") is not None


@pytest.mark.parametrize("name", ["BaseDQN", "BonusDQN", "ApproxRNDDQN", "RNDDQN", "BootstrappedDQN"])
def test_a_signature_has_every_argument_with_the_default_in_force(name):
    agent = getattr(sb3_ext, name)
    parameters = inspect.signature(agent).parameters
    assert parameters.keys() >= inspect.signature(DQN).parameters.keys()
    assert all(p.kind != p.VAR_KEYWORD for p in parameters.values())
    settings = agent(
        "MlpPolicy", "RandomisedChain-v0", **{"bonus": "count"} if name == "BonusDQN" else {}
    ).settings()
    shown = {name: getattr(p.default, "usual", p.default) for name, p in parameters.items()}
    resolved = {"policy", "bonus", "betas", "train_freq"}
    assert [n for n, value in settings.items() if n not in resolved and shown[n] not in (None, value)] == []


def test_a_run_from_before_rewards_were_averaged_is_outdated_by_averaging():
    assert changed_defaults({"bounded": True}, {"bounded": True, "average_rewards": True})
    assert not changed_defaults({"bounded": True}, {"bounded": True, "average_rewards": False})


def test_moving_one_of_our_classes_retrains_nothing():
    def changed(before, after):
        return changed_defaults({"activation_fn": before}, {"activation_fn": after})

    assert not changed("sb3_ext.networks:LeakyReLU", "sb3_ext.layers:LeakyReLU")
    assert changed("sb3_ext.networks:LeakyReLU", "torch.nn:LeakyReLU") and changed("a:Own", "b:Own")
