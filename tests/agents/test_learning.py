"""The acting loop: seeds, epsilon, stopping, and that exploration really happens."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.env_util import make_vec_env

from sb3_ext import ApproxRNDDQN, BonusDQN, UniqueStateVisitCallback, make_agent
from sb3_ext.acting.actor import Actor, other_terms, remember
from sb3_ext.agents import registry
from sb3_ext.compiled.hashing import Random


def test_a_seed_gives_one_run(name, small, learned_state, assert_same):
    first, again, other = (small(name, gym.make("CartPoleSwingUp-v0"), seed=s).learn(50) for s in (1, 1, 2))
    assert isinstance(first, DQN)
    assert_same(learned_state(first), learned_state(again))
    np.testing.assert_array_equal(first.replay_buffer.observations, again.replay_buffer.observations)
    assert (first.replay_buffer.observations[0] != other.replay_buffer.observations[0]).any()


class Blind(gym.Wrapper):
    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}


def test_agents_never_read_info(name, small, learned_state, assert_same):
    envs = gym.make("DeepSea-v0", size=5), Blind(gym.make("DeepSea-v0", size=5))
    assert_same(*(learned_state(small(name, env).learn(40)) for env in envs))


def test_a_stopping_callback_keeps_the_last_transition(name, small):
    model = small(name, gym.make("DeepSea-v0")).learn(100, callback=StopTrainingOnMaxEpisodes(1))
    buffer = model.replay_buffer
    assert buffer.size() == 10
    assert (buffer.dones - buffer.timeouts)[:10, 0].tolist() == [0] * 9 + [1]


def test_every_agent_trains_a_cnn_on_the_maze_with_no_other_argument(name):
    spec = registry.AGENTS[name]
    paying = gym.wrappers.TransformReward(gym.make("RandomMaze-v0"), lambda _: np.random.rand())
    model = spec.load_class()("CnnPolicy", paying, **spec.settings)
    firsts = [value.learner.parameters[0] for value in model.loop.values]
    before = [first.clone() for first in firsts]
    model.learn(model.learning_starts + 3 * model.train_freq.frequency)
    for first, initial in zip(firsts, before, strict=True):
        assert (first != initial).any()
    assert firsts[-1] is next(model.q_net.features_extractor.parameters())


def test_each_env_draws_its_own_epsilon(small):
    model = small("dqn", make_vec_env("CartPole-v1", 2), exploration_final_eps=0.5, two_values=False).learn(
        20
    )
    greedy = model.predict(model._last_obs, deterministic=True)[0]
    strays = np.array([model._sample_action(0, n_envs=2)[0] != greedy for _ in range(1000)])
    assert strays.mean() == pytest.approx(1 / 4, abs=0.03)
    assert strays.all(axis=1).mean() == pytest.approx(1 / 16, abs=0.025)  # one shared draw gives 1 / 8


def test_parallel_envs_keep_the_updates_per_transition(small):
    models = [small("approx-rnd", make_vec_env("CartPole-v1", n)).learn(60) for n in (1, 4)]
    assert [model._n_updates for model in models] == [48, 48]


def test_logged_returns_hold_no_bonus(small):
    model = small("rnd", gym.make("CartPole-v1"), reward_coef=100.0).learn(100)
    assert model.ep_info_buffer
    assert all(episode["r"] == episode["l"] for episode in model.ep_info_buffer)
    assert (model.replay_buffer.rewards[:100] == 1).all()


def test_thompson_acts_on_one_signed_error_for_a_whole_episode(small, scores):
    settings = {"loop_penalty": 0.0, "action_coef": 2.0, "trial_share": 0}  # a trial asks for no bonus
    model = small("approx-rnd-thompson", bonus_kwargs={"k": 16}, learning_starts=19, **settings)
    rows = []
    model.learn(19 * 8, callback=lambda *_: rows.append(int(model.loop.bonus.error_rows[0])) or True)
    episodes = np.reshape(rows, (8, 19))
    assert (episodes == episodes[:, :1]).all()
    assert len(set(rows)) > 3

    unseen = np.linspace(-1, 1, 10, dtype=np.float32)[None]
    errors = model.bonus.errors(th.tensor(unseen))[:, :, model.loop.bonus.error_rows[0]].numpy()
    scores(model, unseen)
    np.testing.assert_allclose(model.loop.actor.optimism, 2 * errors, atol=1e-4)


def test_repeats_are_counted_among_an_episodes_last_steps():
    actor = Actor(1, np.array([0, 2]), Random(0), trail_steps=5)
    actor.playing.is_greedy[0], actor.playing.repeat_penalties[0], actor.actions[0] = True, 1.0, 1
    for actor.states[0] in (7, 8, 7, 8, 8, 9, 9):
        remember(actor, 0)
    assert [other_terms(actor, 0).tolist() for actor.states[0] in (7, 8)] == [[0, -1], [0, -2]]


@pytest.mark.parametrize(
    ("reward", "scales", "factor"), [(7, True, 7), (7, False, 1), (0.5, True, 1), (-7, True, 1)]
)
def test_with_one_value_optimism_scales_with_the_largest_reward_above_one(
    small, scores, reward, scales, factor
):
    env = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: reward)
    settings = {"action_coef": 2.0, "bootstrap_coef": 3.0, "scale_with_reward": scales}
    model = small("approx-rnd", env, two_values=False, **settings).learn(30)
    unseen = np.full((1, 4), 0.1, np.float32)
    expected = model.q_net(th.tensor(unseen)).numpy(force=True) + factor * 2 * model.bonus_values(unseen)
    np.testing.assert_allclose(scores(model, unseen), expected, atol=1e-3)
    model.train(1, 8)
    batch = model.loop.main.batch
    reached = model.replay_buffer.decode(batch.ids[batch.next_rows])
    np.testing.assert_allclose(batch.optimism, factor * 3 * model.bonus_values(reached), atol=1e-3)


def test_the_defaults_cover_a_chain_that_plain_dqn_cannot():
    def states_seen(agent):
        visits = UniqueStateVisitCallback()
        env = gym.make("RandomisedChain-v0", length=40, mapping_seed=1)
        agent("MlpPolicy", env, seed=1).learn(3000, callback=visits)
        return visits.unique_states

    assert states_seen(ApproxRNDDQN) == 40
    assert states_seen(BonusDQN) < 25


def test_presets_apply_in_make_agent_only_and_overrides_win(caplog):
    env = gym.make("DirichletMDP-v0")
    preset = registry.preset("rlsvi", "DirichletMDP-v0")["prior_mean"]
    assert make_agent("rlsvi", env).prior_mean == preset
    assert "preset for DirichletMDP-v0" in caplog.text
    assert registry.AGENTS["rlsvi"].load_class()(env).prior_mean != preset
    assert make_agent("rlsvi", env, prior_mean=7.0).prior_mean == 7
