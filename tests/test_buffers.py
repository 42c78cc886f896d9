import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer

from sb3_ext.buffers import TransitionBuffer

SPACE, ACTIONS = spaces.Box(0, 1e6, (1,)), spaces.Discrete(3)


def fill(buffers, steps, n_envs=1, ending=0.15):
    """Random episodes in which no observation repeats, so that each names its transition."""
    rng = np.random.default_rng(0)
    observations = np.arange(n_envs, dtype=np.float32)[:, None]
    for _ in range(steps):
        following, dones = observations + 10, rng.random(n_envs) < ending
        infos = [{"TimeLimit.truncated": done and rng.random() < 0.5} for done in dones]
        actions, rewards = rng.integers(3, size=n_envs), rng.normal(size=n_envs)
        for buffer in buffers:
            buffer.add(observations, following, actions, rewards, dones, infos)
        observations = following + 10 * dones[:, None].astype(np.float32)


def by_observation(samples):
    fields = ("actions", "next_observations", "dones", "rewards", "discounts")
    table = th.cat([getattr(samples, name).float() for name in fields], dim=1)
    return dict(zip(samples.observations[:, 0].tolist(), table.tolist(), strict=True))


@pytest.mark.parametrize("n_steps", [1, 2, 5])
@pytest.mark.parametrize(("steps", "n_envs"), [(9, 1), (47, 1), (10, 3), (47, 3)])
def test_samples_equal_those_of_the_stock_n_step_buffer(n_steps, steps, n_envs):
    np.random.seed(0)
    settings = {"n_envs": n_envs, "n_steps": n_steps, "gamma": 0.9, "device": "cpu"}
    buffers = [kind(30, SPACE, ACTIONS, **settings) for kind in (TransitionBuffer, NStepReplayBuffer)]
    fill(buffers, steps, n_envs)
    ours, stock = (by_observation(buffer.sample(2000)) for buffer in buffers)
    assert ours.keys() == stock.keys()
    for observation, row in stock.items():
        assert ours[observation] == pytest.approx(row, abs=1e-5)


def test_a_window_stops_at_a_reset_that_no_done_flag_announced():
    buffer = TransitionBuffer(10, SPACE, ACTIONS, n_steps=3, gamma=0.5)
    for here, there in [(0, 1), (1, 2), (0, 1), (1, 2)]:
        buffer.add(np.array([[here]]), np.array([[there]]), np.zeros(1), np.ones(1), np.zeros(1), [{}])
    windows = buffer.windows(np.array([0, 1]))
    assert windows.indices.tolist() == [[0, 1, 1], [1, 1, 1]]
    assert (buffer.returns(windows).tolist(), windows.discounts.tolist()) == ([1.5, 1], [0.25, 0.5])


def test_the_recent_share_comes_from_the_newest_steps():
    buffer = TransitionBuffer(100, SPACE, ACTIONS, n_envs=2, recent_fraction=0.25, recent_steps=6)
    fill([buffer], 51, n_envs=2)
    buffer.rng = np.random.default_rng(0)
    indices = buffer.draw(4000)
    assert set(indices[:1000]) == {96, 97, 98, 99, 0, 1} == set(buffer.newest(6))
    assert set(indices[1000:]) == set(range(100))


def test_masks_and_noise_are_drawn_once_and_saved():
    buffer = TransitionBuffer(600, SPACE, ACTIONS, n_envs=2, n_members=8, mask_prob=0.3, reward_noise=2.0)
    buffer.rng = np.random.default_rng(0)
    fill([buffer], 200, n_envs=2)
    masks, noise = buffer.masks[:200].copy(), buffer.noise[:200].copy()
    assert (masks.mean(), noise.std()) == (pytest.approx(0.3, abs=0.03), pytest.approx(2, abs=0.1))
    assert (masks[:, 0] != masks[:, 1]).any() and (masks[..., 0] != masks[..., 1]).any()
    buffer.sample(50)
    fill([buffer], 20, n_envs=2)
    loaded = pickle.loads(pickle.dumps(buffer))
    assert np.array_equal(loaded.masks[:200], masks) and np.array_equal(loaded.noise[:200], noise)
    assert np.array_equal(loaded.observations, buffer.observations)


def test_each_observation_is_kept_once_and_nothing_outlives_the_buffer():
    buffer = TransitionBuffer(20, SPACE, ACTIONS)
    fill([buffer], 500, ending=0)
    assert len({id(key) for key in [*buffer.keys.flat, *buffer.next_keys.flat]}) == 21
    assert len(buffer._shared) <= 22


def test_a_deep_sea_100_transition_takes_bytes_and_not_80_kilobytes():
    buffer = TransitionBuffer(200, spaces.Box(0, 1, (100, 100)), ACTIONS)
    states = np.eye(201, 10_000, dtype=np.float32).reshape(-1, 1, 100, 100)
    for step in range(200):
        buffer.add(states[step], states[step + 1], np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    assert len(pickle.dumps((buffer.keys, buffer.next_keys))) < 200 * 30
    assert np.array_equal(buffer.next_observations, states[1:])


def test_refusals():
    with pytest.raises(ValueError, match=r"1,000,000,000,000 transitions needs 120,000.0 GB"):
        TransitionBuffer(10**12, SPACE, ACTIONS)
    with pytest.raises(ValueError, match="optimize_memory_usage"):
        TransitionBuffer(10, SPACE, ACTIONS, optimize_memory_usage=True)
    buffer = TransitionBuffer(10, SPACE, ACTIONS)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1)
    buffer.format_version += 1
    with pytest.raises(ValueError, match="upgrade gym-hardexplore"):
        pickle.loads(pickle.dumps(buffer))


def store(buffer, rows):
    """Each row has an (observation, action, reward) for each env."""
    for row in rows:
        states, actions, rewards = np.array(row, float).T
        buffer.add(states[:, None], states[:, None], actions, rewards, 0 * rewards, [{}] * len(row))


def test_distinct_draws_are_even_over_pairs_and_keep_each_pairs_outcomes_in_proportion():
    buffer = TransitionBuffer(200, SPACE, ACTIONS, distinct_fraction=1.0)
    buffer.rng = np.random.default_rng(0)
    store(buffer, [[(0, 0, step % 4 == 0)] for step in range(100)] + [[(0, 1, 0)], [(5, 0, 0)]])
    indices = buffer.draw(9000)
    assert np.bincount(indices.clip(99) - 99) / 9000 == pytest.approx([1 / 3] * 3, abs=0.02)
    assert buffer.rewards.take(indices[indices < 100]).mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize("n_states", [2, 10, 10**6])
def test_distinct_draws_follow_a_buffer_that_wraps_and_is_reloaded(n_envs, n_states):
    rng = np.random.default_rng(0)
    buffer = TransitionBuffer(12, SPACE, ACTIONS, n_envs=n_envs, distinct_fraction=1.0)
    for step in range(60):
        store(buffer, [rng.integers([n_states, 2, 1], size=(n_envs, 3))])
        if step == 30:
            buffer = pickle.loads(pickle.dumps(buffer))
        buffer.rng = rng
        stored = buffer.size() * n_envs
        pairs = list(zip(buffer.keys.flat[:stored], buffer.actions.flat[:stored], strict=True))
        expected = [1 / (pairs.count(pair) * len(set(pairs))) for pair in pairs]
        assert np.bincount(buffer.draw(3000), minlength=stored) / 3000 == pytest.approx(expected, abs=0.04)
