"""With a second thread, an agent learns bit for bit what it does with one."""

import threading

import gymnasium as gym
import pytest
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.cli import main
from sb3_ext.compiled import table
from sb3_ext.compiled.second_core import SecondCore


@pytest.fixture
def two_threads():
    th.set_num_threads(2)
    yield
    th.set_num_threads(1)


def has_second_thread():
    return any(thread.name == "second core" for thread in threading.enumerate())


def pole():
    return gym.make("CartPole-v1")


def bits():
    return BitFlippingEnv(5)


HINDSIGHT = {"replay_buffer_class": HerReplayBuffer}
CASES = {
    "a bonus": ("approx-rnd", pole, {}),
    "a bonus in torch": ("rnd", pole, {}),
    "an ensemble": ("bsp", pole, {}),
    "memory": ("approx-rnd", pole, {"memory": True}),
    "fine actions": ("approx-rnd", lambda: gym.make("Pendulum-v1"), {}),
    "hindsight": ("approx-rnd", bits, HINDSIGHT),
    "hindsight for both values": ("bsp", bits, HINDSIGHT),
    "normalised envs": ("approx-rnd", lambda: VecNormalize(make_vec_env(pole, 3)), {}),
    "RMSprop": ("approx-rnd", pole, {"policy_kwargs": {"optimizer_class": th.optim.RMSprop}}),
    "an optimiser in torch": ("approx-rnd", pole, {"policy_kwargs": {"optimizer_class": th.optim.SGD}}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("two_threads")
def test_two_threads_learn_what_one_does(small, learned_state, assert_same, monkeypatch, case):
    for name in ("FIRST_SLOTS", "MAX_SLOTS"):  # so that tables start afresh while a job is reading them
        monkeypatch.setattr(table, name, 64)
    name, make_env, settings = CASES[case]
    states, seen = [], []
    for count in (2, 1):
        th.set_num_threads(count)
        model = small(name, make_env(), **settings)
        model.learn(300, lambda *_: seen.append(has_second_thread()) or True).train(20, 8)
        assert seen[-1] == (count == 2) and th.get_num_threads() == count and not has_second_thread()
        states.append(learned_state(model))
    assert_same(*states)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("name", "settings", "left"),
    [
        ("approx-rnd", {}, 1),
        ("dqn", {}, 2),
        ("approx-rnd", {"policy_kwargs": {"activation_fn": th.nn.Tanh}}, 2),
    ],
)
def test_torch_gives_up_a_thread_only_for_compiled_jobs_and_gets_it_back(small, name, settings, left):
    def interrupt(*_):
        if model.num_timesteps == 30:
            raise KeyboardInterrupt(th.get_num_threads())
        return True

    model = small(name, pole(), **settings)
    with pytest.raises(KeyboardInterrupt, match=str(left)):
        model.learn(40, interrupt)
    assert th.get_num_threads() == 2 and not has_second_thread()


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("count", [1, 2])
def test_the_command_line_uses_a_spare_core(monkeypatch, tmp_path, count):
    started = []
    monkeypatch.setattr(SecondCore, "_start_thread", lambda _: started.append(True))
    th.set_num_threads(count)
    assert main(["train", "approx-rnd", "CartPole-v1", "--steps", "220", "--out", str(tmp_path / "run")]) == 0
    assert bool(started) == (count == 2)
