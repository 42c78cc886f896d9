"""What programs import, and what ``help`` shows them."""

import inspect

import pytest
from stable_baselines3 import DQN

import sb3_ext
from sb3_ext.experiments.sweeps.planning import changed_defaults


@pytest.mark.parametrize("name", ["BaseDQN", "BonusDQN", "ApproxRNDDQN", "RNDDQN", "BootstrappedDQN"])
def test_a_signature_has_stock_dqns_arguments_and_the_real_choices(name):
    agent = getattr(sb3_ext, name)
    parameters = inspect.signature(agent).parameters
    assert parameters.keys() >= inspect.signature(DQN).parameters.keys()
    own = {"n_members", "prior_scale"} if name == "BootstrappedDQN" else {"exploit_share", "reward_coef"}
    assert parameters.keys() >= {"denoise", "input_scale", "action_levels"} | (
        set() if name == "BaseDQN" else own
    )


def test_an_added_or_removed_argument_is_a_change():
    assert changed_defaults({"a": 1, "gone": 2, "seed": 0}, {"a": 1, "new": None, "seed": 1}) == [
        "new",
        "gone",
    ]


def test_moving_one_of_our_classes_retrains_nothing():
    def changed(before, after):
        return changed_defaults({"activation_fn": before}, {"activation_fn": after})

    assert not changed("sb3_ext.networks:LeakyReLU", "sb3_ext.layers:LeakyReLU")
    assert changed("sb3_ext.networks:LeakyReLU", "torch.nn:LeakyReLU") and changed("a:Own", "b:Own")
