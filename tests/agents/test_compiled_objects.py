"""Compiled objects hold addresses, and rows that were worked out earlier. Neither may outlive its truth."""

import copy
import json
import subprocess
import sys

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_ext.bonuses.opiq import OpiqRND
from sb3_ext.values.learners import CompiledLearner
from sb3_ext.values.value import no_memory


def sea():
    return gym.make("DeepSea-v0", size=5)


KINDS = {
    "a bonus": ("approx-rnd", {}),
    "memory": ("approx-rnd", {"memory": True}),
    "a CNN": ("approx-rnd", {"policy": "CnnPolicy"}),
    "an ensemble": ("bsp", {}),
}
CARRY_ON = """
import pickle, sys
import numpy as np
for path in sys.argv[1:]:
    with open(path, "rb") as file:
        model = pickle.load(file)
    model.set_random_seed(1)
    np.save(path, model.learn(30, reset_num_timesteps=False).policy.parameters_to_vector())
"""


def carried_on(model):
    if model.loop.memories:  # a copy works its carries out afresh
        model.loop.memories.forget()
    for trial in model.loop.trials.running.values():  # and does not count a trial that is under way
        trial.is_measured = True
    model.set_random_seed(1)
    return model.learn(30, reset_num_timesteps=False).policy.parameters_to_vector()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", [copy.deepcopy, lambda model: cloudpickle.loads(cloudpickle.dumps(model))])
def test_a_copy_carries_on_as_its_original_does_and_leaves_it_alone(
    small, learned_state, assert_same, kind, way
):
    name, settings = KINDS[kind]
    model = small(name, sea(), **settings).learn(100)
    before, vector, twin = learned_state(model), model.policy.parameters_to_vector(), way(model)
    after = carried_on(twin)
    assert all(type(value.learner) is CompiledLearner for value in twin.loop.values)
    assert_same(learned_state(model), before)
    assert (after != vector).any()
    np.testing.assert_allclose(carried_on(model), after, atol=1e-5)


def test_a_pickle_carries_on_in_another_process(small, tmp_path):
    models = [small(name, sea(), **settings).learn(100) for name, settings in KINDS.values()]
    paths = [tmp_path / str(number) for number in range(len(models))]
    for model, path in zip(models, paths, strict=True):
        path.write_bytes(cloudpickle.dumps(model))
    subprocess.run([sys.executable, "-c", CARRY_ON, *paths], check=True)
    for model, path in zip(models, paths, strict=True):
        np.testing.assert_allclose(np.load(f"{path}.npy"), carried_on(model), atol=1e-5)


@pytest.mark.parametrize("optimiser", [th.optim.Adam, th.optim.RMSprop])
def test_an_unchanged_network_is_not_compiled_again(small, optimiser):
    model = small("bsr", gym.make("CartPole-v1"), policy_kwargs={"optimizer_class": optimiser}).learn(80)
    before, after = ([value.learner.chains for value in model.learn(20).loop.values] for _ in range(2))
    assert before == after


@pytest.mark.parametrize("bonus", ["rnd", OpiqRND])
def test_a_bonus_that_learns_in_batches_is_never_stale(small, bonus):
    model = small("rnd", sea(), bonus=bonus, bonus_kwargs={"update_every": 5, "learning_rate": 0.01}).learn(
        30
    )
    optimism, experience = model.loop.bonus, model.loop.experience

    def check(*_):
        ids = experience.ring.states[:20]
        expected = model.bonus.evaluate(experience.reader.of_ids(ids))
        np.testing.assert_allclose(optimism.steady.values(ids), expected, rtol=1e-4)
        return True

    model.learn(12, check, reset_num_timesteps=False)
    next(model.bonus.predictor.parameters()).data.mul_(2)
    model.learn(1, check, reset_num_timesteps=False)


READY_LAYERS = """
import json
import sb3_ext
from sb3_ext.networks.layers import convolution, flatten, gelu, linear
for name in ("approx-rnd", "bsp"):
    sb3_ext.make_agent(name, "CartPole-v1", learning_starts=10).learn(40)
modules = convolution, flatten, gelu, linear
print(json.dumps([bool(module.forward.overloads or module.backward.overloads) for module in modules]))
"""


def test_a_flat_agent_compiles_only_the_layers_that_it_has():
    run = subprocess.run([sys.executable, "-c", READY_LAYERS], capture_output=True, check=True)
    assert json.loads(run.stdout) == [False, False, False, True]


def shift(normaliser):
    normaliser.obs_rms.mean += 0.3


def replace_statistics(normaliser):
    normaliser.obs_rms = copy.deepcopy(normaliser.obs_rms)
    normaliser.obs_rms.var = 1.5 * normaliser.obs_rms.var


def toggle(name):
    return lambda normaliser: setattr(normaliser, name, not getattr(normaliser, name))


CHANGES = {
    "nothing": lambda normaliser: None,
    "shifted": shift,
    "replaced": replace_statistics,
    "clipped": lambda normaliser: setattr(normaliser, "clip_obs", 0.7 * normaliser.clip_obs),
    "switched off and on": toggle("norm_obs"),
    "frozen and thawed": toggle("training"),
}


class Changing(BaseCallback):
    def __init__(self, change, moment):
        super().__init__()
        self.change, self.moment = change, moment

    def at(self, moment):
        if moment == self.moment:
            self.change(self.model.get_vec_normalize_env())
        return True

    def _on_rollout_start(self):
        self.at("before acting")

    def _on_step(self):
        return self.at("after a step")

    def _on_rollout_end(self):
        self.at("before an update")


def check_rows_at_each_stage(model, monkeypatch):
    """Returns a list of the stages, as they come. Each finds the kernels' values equal to torch's."""
    loop, checked = model.loop, []

    @th.no_grad()
    def check(stage):
        ids = np.unique(loop.experience.ring.observations[: model.replay_buffer.size()])
        batch = loop.experience.reader.of_ids(ids)
        for learner in (value.learner for value in loop.values):
            expected = learner.online.estimates(batch.inputs)
            np.testing.assert_allclose(learner.values(batch, no_memory(len(ids))), expected, atol=1e-4)
        if loop.bonus:
            np.testing.assert_allclose(model.bonus.evaluate(batch), model.bonus(batch.inputs), atol=1e-3)
        checked.append(stage)

    def checking(stage, method):
        return lambda *arguments: (method(*arguments), check(stage))[0]

    for stage in ("act", "observe", "update"):
        monkeypatch.setattr(loop, stage, checking(stage, getattr(loop, stage)))
    return checked


@pytest.mark.parametrize("name", ["approx-rnd", "bsp"])
@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_no_row_is_stale_whatever_is_done_to_a_normaliser(small, monkeypatch, name, is_training, change):
    env = VecNormalize(DummyVecEnv([sea]), clip_obs=2.0)
    model = small(name, env).learn(40)
    env.training, checked = is_training, check_rows_at_each_stage(model, monkeypatch)
    for moment in ("before acting", "after a step", "before an update"):
        model.learn(4, Changing(CHANGES[change], moment), reset_num_timesteps=False)
        CHANGES[change](env)
        model.learn(1, reset_num_timesteps=False)
        CHANGES[change](env)
        model.train(1, 8)
    assert set(checked) == {"act", "observe", "update"}


def test_no_row_is_stale_when_a_normaliser_comes_or_goes(small, monkeypatch):
    model = small("bsp", sea()).learn(40)
    checked = check_rows_at_each_stage(model, monkeypatch)
    for env in (VecNormalize(DummyVecEnv([sea])), VecNormalize(DummyVecEnv([sea]), training=False), sea()):
        model.set_env(env)
        model.learn(5, reset_num_timesteps=False)
    assert checked.count("update") == 15
