"""An ensemble's view of noisy rewards, against values worked out by hand and by pandas."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_ext import BootstrappedDQN
from sb3_ext.compiled.batch import Batch
from sb3_ext.compiled.hashing import Random
from sb3_ext.replay.buffer import TransitionBuffer
from sb3_ext.replay.episodes import Episodes
from sb3_ext.replay.reward_averages import RewardAverages
from sb3_ext.replay.samplers import Sampler
from sb3_ext.values.task import TaskObjective, draw_task_batch


def follow(size=100):
    buffer = TransitionBuffer(size, spaces.Discrete(9999), spaces.Discrete(2), "cpu")
    episodes = Episodes(buffer.ring, 0.0, True, RewardAverages(size, 0))
    episodes.buffer = buffer
    return episodes


def member_rewards(episodes, n_members):
    """What each member learns from, for each stored transition."""
    batch = Batch(200, n_members, np.array([0, 2]))
    draw_task_batch(TaskObjective(unit=1), Sampler(random=Random(0)), episodes, batch)
    return batch.rewards[np.unique(batch.indices, return_index=True)[1]].astype(float)


def add(episodes, reward, state=0, action=0, after=1, ended=True):
    episodes.buffer.add(*(np.array([part]) for part in (state, after, action, reward, ended)), [{}])
    episodes.catch_up()


def test_members_scatter_about_the_mean_by_its_standard_error():
    episodes = follow()
    for reward in (1, 2, 6):
        add(episodes, reward)
    seen = member_rewards(episodes, 4000)
    np.testing.assert_allclose(seen, seen[[0, 0, 0]])
    assert (seen.mean(), seen.std()) == pytest.approx((3, (7 / 3) ** 0.5), abs=0.06)


@pytest.mark.parametrize("other", [{"state": 2}, {"action": 1}, {"after": 2}, {"ended": False}])
def test_a_reward_that_follows_from_the_transition_is_left_alone(other):
    episodes = follow()
    for _ in range(3):
        add(episodes, 0.1)
        add(episodes, 0.7, **other)
    assert member_rewards(episodes, 1).tolist() == episodes.buffer.rewards[:6].tolist()


def test_only_stored_transitions_count_and_only_they_are_remembered():
    episodes, rng = follow(size=20), np.random.default_rng(0)
    for step in range(500):
        add(episodes, 1000 + rng.normal(), state=rng.integers(3) if step % 4 else step + 3)
    buffer, averages = episodes.buffer, episodes.averages
    groups = pd.Series(buffer.rewards[:, 0], dtype=float).groupby(buffer.observations[:, 0, 0])
    seen = member_rewards(episodes, 4000)
    np.testing.assert_allclose(seen.mean(1), groups.transform("mean"), atol=0.03)
    np.testing.assert_allclose(seen.std(1), groups.transform("sem").fillna(0), rtol=0.05)
    assert averages.newest.count == groups.ngroups and np.count_nonzero(seen.std(1)) >= 10


def test_a_lucky_draw_does_not_make_an_episode_the_best():
    episodes = follow()
    for reward in (0, 0, 0, 0, 3):
        add(episodes, reward)
    add(episodes, 1, action=1)
    assert (episodes.best_return, episodes.best.tolist()) == (1, [5, 4])


def noisy_sea():
    return gym.make("DeepSea-v0", size=3, stochastic=True)


def test_lucky_draws_set_the_unit_only_without_averages(small):
    averaged, raw = (
        small("bsp", noisy_sea(), average_rewards=flag, centre_rewards=False).learn(450)
        for flag in (True, False)
    )
    assert raw.reward_scale.unit == abs(raw.replay_buffer.rewards).max()
    assert averaged.reward_scale.unit < abs(averaged.replay_buffer.rewards).max() - 0.5


def test_it_changes_nothing_where_rewards_have_no_noise(small, learned_state, assert_same):
    assert_same(*(learned_state(small("bsp", average_rewards=flag).learn(150)) for flag in (True, False)))


def test_rewritten_and_loaded_rewards_are_averaged_afresh(small, tmp_path):
    model = small("bsp", noisy_sea()).learn(150)
    model.replay_buffer.rewards += 10
    model.learn(1, reset_num_timesteps=False).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = BootstrappedDQN.load(tmp_path / "model", noisy_sea())
    loaded.load_replay_buffer(tmp_path / "buffer")
    loaded.learn(1, reset_num_timesteps=False)
    seen = [member_rewards(each.loop.experience.episodes, 3) for each in (model, loaded)]
    assert np.median(seen[0]) > 8
    np.testing.assert_allclose(np.median(seen[0]), np.median(seen[1]), atol=0.1)


def test_the_unbounded_learner_refuses_it(small):
    with pytest.raises(ValueError, match="average_rewards has no effect with bounded=False"):
        small("bsp", bounded=False, average_rewards=True)
