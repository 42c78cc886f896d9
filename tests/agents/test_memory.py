"""memory=True: what the network is told, and that training and predict tell it the same."""

import copy
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_with_masks
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_ext import BonusDQN, make_agent
from sb3_ext.networks.extractors import GridExtractor
from sb3_ext.networks.layers.recurrence import N_AVERAGING, N_GATED, Recurrence
from sb3_ext.networks.memory import Memory
from sb3_ext.values.learners import obstacles


class Cue(gym.Env):
    """One of two cues shows, then nothing for three steps, and then naming it pays. Action 2 is illegal."""

    observation_space, action_space = spaces.Box(0, 1, (3,)), spaces.Discrete(3)

    def action_masks(self):
        return np.array([True, True, False])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = self.np_random.integers(2), 0
        return np.eye(3, dtype="f")[self.cue], {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == 5
        return np.float32([0, 0, self.steps == 4]), float(is_over and action == self.cue), is_over, False, {}


def test_each_kind_of_unit_by_hand():
    core = Recurrence(1, 1, 4, th.nn.ReLU)
    core.gating.weight.data.zero_()
    # Every gate is a half, every candidate 2, and the line takes in 7, 8 and 9.
    core.gating.bias.data = th.tensor([0.0] * N_GATED + [2.0] * N_GATED + [7, 8, 9])
    rows = th.full((4, core.carry_size + 3), 6.0)
    rows[0, :-1], rows[:, -1] = 0, th.tensor([0, 1, 0, 3])
    _, carries = core(th.zeros(4, 1), Memory.of(rows, core), None)
    averaging, peak = carries[:, [0, N_AVERAGING]].T.tolist()
    assert averaging == [2, 2, 4, 3] and peak == [2, 2, 3, 2]
    assert carries[:, N_GATED : N_GATED + 7].tolist() == [
        [7, 8, 9, 0, 0, 0, 0],
        [7, 8, 9, 7, 8, 9, 0],
        [7, 8, 9, 6, 6, 6, 6],
        [7, 8, 9, 7, 8, 9, 6],
    ]


def test_the_decay_of_inputs_spares_the_last_action(small):
    network = small("dqn", Cue(), memory=True).q_net
    network.scale_inputs(0)
    assert not network.core.hidden[0].weight[:3].any() and network.core.hidden[0].weight[3:].all()


@pytest.mark.parametrize(("steps", "strength"), [(600, 27), (2000, 50)])
def test_a_memory_s_decay_falls_with_the_cube_of_the_steps(small, steps, strength):
    model = small("dqn", Cue(), memory=True, memory_decay_steps=0, max_grad_norm=1e-30).learn(200)
    model.memory_decay_steps, network = steps, model.q_net
    head, hidden = network.q_net[0].weight, network.core.hidden[0].weight
    before, factor = (head.clone(), hidden.clone()), np.exp(-8 * 1e-3 * strength)
    model.loop.main.after_update(8)
    for weight, old, count in zip((head, hidden), before, (network.core.carry_size, 2 * 3), strict=True):
        th.testing.assert_close(weight, th.cat([old[:-count], factor * old[-count:]]))


def test_the_gating_s_weights_cannot_wander_without_limit(small):
    model = small("dqn", Cue(), memory=True, max_grad_norm=1e-30).learn(200)
    gating, before = model.q_net.core.gating, copy.deepcopy(model.q_net.core.gating)
    model.train(1000, 8)
    assert th.equal(gating.bias, before.bias)
    assert (gating.weight.norm() / before.weight.norm()).item() == pytest.approx(np.exp(-0.05), abs=0.01)


def test_one_batch_in_four_has_long_sequences(small):
    model, lengths = small("dqn", Cue(), memory=True, n_steps=2).learn(200), []
    for _ in range(8):
        model.train(1, 16)
        lengths.append(model.loop.main.sampler.length)
    assert sorted(lengths) == [2] * 6 + [8] * 2


def test_a_memory_that_was_trained_elsewhere_does_not_decay(small):
    trained, heir = small("dqn", Cue(), memory=True).learn(200), small("dqn", Cue(), memory=True)
    heir.policy.load_state_dict(trained.policy.state_dict())
    assert (trained.memory_decay_steps, heir.learn(50).memory_decay_steps) == (20_000, 0)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3),
        spaces.Box(0, 1, (5, 4, 4), bool),
        spaces.Box(0, 1, (5, 4, 3)),
        spaces.Box(0, 255, (8, 8, 3), np.uint8),
        spaces.Dict(b=spaces.Discrete(2), a=spaces.Box(-9, 9, (40,))),
    ],
)
@pytest.mark.parametrize("actions", [spaces.Discrete(3), spaces.MultiDiscrete([40, 30])])
def test_predict_carries_the_memory_that_training_acted_on_and_replays(
    small, noise_env, space, actions, monkeypatch
):
    def make_env():
        env = noise_env(space)
        env.action_space = actions
        return env

    model, seen = small("approx-rnd", make_vec_env(make_env, 2), memory=True, denoise=False).learn(28), []
    model.learning_rate, model.input_decay = 0.0, 0.0  # so that one network gives every carry
    model.lr_schedule = lambda _: 0.0
    model.q_net.q_net[0].bias.data += 1e-3  # a write makes the average the latest weights too

    def note(step, _):
        actor = model.loop.actor
        seen.append((model._last_obs, actor.actions.copy(), model.loop.memory.copy()))
        return True

    model.learn(20, note, reset_num_timesteps=False)
    told, state, steps = [], None, iter(seen)
    monkeypatch.setattr(
        "sb3_ext.acting.predicting.choose_greedily", lambda actor: np.copyto(actor.actions, taken)
    )
    hook = model.q_net.core.register_forward_pre_hook(
        lambda _, given: told.append(th.cat(given[1], 1).numpy())
    )
    for step, (observations, taken, memory) in enumerate(steps):  # noqa: B007
        state = model.predict(observations, state, np.full(2, step % 7 == 0), deterministic=True)[1]
        np.testing.assert_allclose(told[-1], memory, atol=1e-4)
    assert not told[7].any() and told[6].any()

    hook.remove()
    model.train(1, 200)
    batch, acted_on = model.loop.main.batch, np.concatenate([memory for *_, memory in seen])
    noted = batch.indices >= 28
    given = batch.memory[:, :-1]
    np.testing.assert_allclose(given[batch.rows[noted]], acted_on[batch.indices[noted] - 28, :-1], atol=1e-4)
    noted &= model.replay_buffer.ring.continues[batch.indices]
    np.testing.assert_allclose(
        given[batch.next_rows[noted]], acted_on[batch.indices[noted] - 26, :-1], atol=1e-4
    )
    # So the links change nothing, and only let the gradient pass.
    inputs, rows = (
        model.loop.experience.reader.of_ids(batch.ids[: batch.n_ids]).inputs,
        th.tensor(batch.memory[: batch.n_ids]),
    )
    is_recent = th.tensor(np.isin(np.arange(batch.n_ids), batch.next_rows[noted]))
    assert rows[is_recent, -1].all()
    th.testing.assert_close(
        *(model.q_net.recur(inputs, own)[1][is_recent] for own in (rows, rows[:, :-1])), atol=1e-3, rtol=0
    )


def test_every_agent_trains_saves_and_carries_on(name, small, tmp_path):
    layers = {"net_arch": [8], "activation_fn": th.nn.Tanh if len(name) % 2 else th.nn.ReLU}
    model = small(name, Cue(), memory=True, policy_kwargs=layers).learn(60)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = type(model).load(tmp_path / "model", Cue())
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.learn(5, reset_num_timesteps=False)
    told = (each.replay_buffer.ring.memories[:60, :6] for each in (model, loaded))
    np.testing.assert_array_equal(*told)
    assert loaded.replay_buffer.ring.memories[:65, 6:].any(1).all()
    assert loaded.replay_buffer.ring.memories[64].any() and loaded._n_updates == model._n_updates + 5


@pytest.mark.parametrize("name", ["approx-rnd", "bsp"])
def test_a_cue_is_remembered_and_a_caller_who_drops_the_state_is_told(name):
    model = make_agent(name, Cue(), memory=True, seed=100).learn(1500)
    assert evaluate_policy(model, Monitor(Cue()), 20)[0] == 1
    with pytest.warns(UserWarning, match="the last call's is used"):
        assert evaluate_with_masks(model, Monitor(Cue()), 20)[0] == 1
    with pytest.warns(UserWarning, match="not given back its state, so it acts as at an episode's start"):
        for _ in range(2):
            model.predict(np.zeros(3, "f"))


def test_mistakes_are_named(small):
    model = small("dqn", Cue(), memory=True)
    with pytest.raises(ValueError, match="what predict last returned for these 2 envs"):
        model.predict(np.zeros((2, 3)), model.predict(np.zeros(3))[1])
    with pytest.raises(ValueError, match="memory cannot change"):
        model.memory = False


def test_steps_that_a_callback_adds_get_their_memories_too():
    model = make_agent("approx-rnd", Cue(), memory=True, learning_starts=20, seed=0)

    def add(*_):
        if model.num_timesteps == 62:
            cue = np.eye(3, dtype="f")[:1]
            model.replay_buffer.add(cue, 0 * cue, np.zeros(1, int), np.zeros(1), np.zeros(1), [{}])
            model.gamma = 0.99
        return True

    ring = model.learn(70, add).replay_buffer.ring
    assert ring.memories[:71, :3].argmax(1).tolist() == ring.actions[:71, 0].tolist()
    assert ring.memories[:71, 6:].any(1).all()


@pytest.mark.parametrize("n_envs", [1, 3])
def test_a_sweep_brings_old_carries_up_to_the_present_weights(small, n_envs):
    env = make_vec_env("CartPole-v1", n_envs)
    model = small("dqn", env, memory=True, learning_rate=0.01, buffer_size=300).learn(420)
    ring, memories = model.replay_buffer.ring, model.loop.memories
    stale = ring.memories.copy()
    for _ in range(400):
        memories.catch_up()
    swept = ring.memories.copy()
    memories.forget()
    memories.refresh()
    whole = ring.newest(150)  # the oldest episodes have lost their beginnings
    np.testing.assert_allclose(swept[whole], ring.memories[whole], atol=1e-4)
    assert abs(stale - swept).max() > 0.01


def test_new_parameters_bring_new_carries(small):
    model, other = (small("dqn", Cue(), memory=True, seed=seed).learn(40) for seed in (0, 1))
    model.set_parameters(other.get_parameters())
    model.train(0)
    first = model.q_net.recur(model.loop.experience.observations(np.arange(1)).inputs, None)[1]
    np.testing.assert_allclose(model.replay_buffer.ring.memories[:1, 6:-1], first.detach(), atol=1e-5)


def test_an_old_files_parameters_bring_their_fixed_summary():
    path = Path(__file__).parents[1] / "fixtures/stateful-4/memory.zip"
    old = BonusDQN.load(path)
    model = make_agent("dqn", "CartPole-v1", memory=True, policy_kwargs={"net_arch": old.policy.net_arch})
    model.set_parameters(path)
    np.testing.assert_array_equal(*(each.q_values(np.ones(4)) for each in (model, old)))


class Flagged(gym.Env):
    """Eight signs go by, one of them flagged, and the last step asks which that was."""

    observation_space, action_space = spaces.Box(0, 1, (4,)), spaces.Discrete(2)

    def view(self):
        return np.float32(
            [*np.eye(2)[self.signs[self.step_count]], self.step_count == self.flag, self.step_count == 8]
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.signs, self.flag, self.step_count = (
            self.np_random.integers(2, size=10),
            self.np_random.integers(8),
            0,
        )
        return self.view(), {}

    def step(self, action):
        self.step_count += 1
        is_over = self.step_count == 9
        return self.view(), float(is_over and action == self.signs[self.flag]), is_over, False, {}


def test_it_learns_what_to_keep_and_its_policy_carries_the_state_too(tmp_path):
    model = make_agent("approx-rnd", Flagged(), memory=True, seed=100).learn(8000)
    model.policy.save(tmp_path / "policy")
    alone = type(model.policy).load(tmp_path / "policy")
    for player in (model, model.policy, alone, copy.deepcopy(model).policy, copy.deepcopy(model.policy)):
        assert evaluate_policy(player, make_vec_env(Flagged, 2, seed=0), 30)[0] > 0.9


class Coins(gym.Env):
    """Three coins show, and a last step pays for their parity."""

    observation_space, action_space = spaces.Discrete(7), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coins, self.steps = self.np_random.integers(2, size=3), 0
        return self.coins[0], {}

    def step(self, action):
        self.steps += 1
        observation = 2 * self.steps + self.coins[self.steps] if self.steps < 3 else 6
        return observation, self.steps == 4 and action == self.coins.sum() % 2, self.steps == 4, False, {}


def test_a_dependence_that_no_two_steps_show_is_learnt():
    model = make_agent("approx-rnd", Coins(), memory=True, seed=100).learn(6000)
    assert evaluate_policy(model, Monitor(Coins()), 40)[0] == 1


@pytest.mark.filterwarnings("error")
def test_episodes_of_one_step_need_no_state(small, tmp_path):
    small("dqn", gym.wrappers.TimeLimit(Coins(), 1), memory=True).learn(60).save(tmp_path / "model")
    model = BonusDQN.load(tmp_path / "model")
    assert len({model.predict(0, deterministic=True)[0].item() for _ in range(30)}) == 1


def test_a_state_may_go_through_json(small):
    model = small("dqn", Coins(), memory=True).learn(60)
    state = model.predict(2, model.predict(1)[1])[1]
    lists = json.loads(json.dumps([part.tolist() for part in state]))
    for given in (lists, tuple(np.array(part, float) for part in lists)):
        np.testing.assert_equal(*(model.predict(4, each, deterministic=True) for each in (given, state)))


def test_an_ensemble_whose_priors_have_no_twin_learns_by_autograd(small, noise_env):
    env = noise_env(spaces.Box(0, 255, (8, 8, 3), np.uint8))
    model = small("bsp", env, bounded=False, memory=True).learn(14)
    assert model._n_updates and not model.policy.is_compiled
    with pytest.raises(ValueError, match="cannot each have a GridExtractor"):
        small("bsp", env, bounded=False, policy_kwargs={"features_extractor_class": GridExtractor})


@pytest.mark.parametrize("net_arch", [[], [8, 8]])
def test_an_activation_within_the_core_is_named_as_what_is_slow(net_arch, small):
    model = small(
        "dqn", Cue(), memory=True, policy_kwargs={"activation_fn": th.nn.Tanh, "net_arch": net_arch}
    )
    assert [each.cause for each in obstacles(model.policy.task_networks())] == ["activation_fn is Tanh"]


def test_training_on_a_filled_buffer_renews_its_carries(small):
    model = small("dqn", Cue(), memory=True, learning_rate=0.01).learn(60)
    model.train(1, 8)
    stale = model.replay_buffer.ring.memories.copy()
    model.train(100, 8)
    assert abs(model.replay_buffer.ring.memories - stale).max() > 0.01
