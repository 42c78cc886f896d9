"""What is read from the buffer, the scale of its rewards, and the betas' shares, all worked out by hand."""

import math
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from sb3_ext.agents.trackers import episodes as module
from sb3_ext.agents.trackers.episodes import Episodes
from sb3_ext.agents.trackers.ladder import Ladder, shares, shortfall
from sb3_ext.buffers import TransitionBuffer
from sb3_ext.compiled.sampling import draw_runs, merge
from sb3_ext.values.reward_scale import RewardScale, centred, value_bounds


def empty(size=100, n_envs=1):
    return TransitionBuffer(size, spaces.Discrete(999), spaces.Discrete(2), "cpu", n_envs)


def walk(buffer, *paths, total=0.0, ends=True):
    """Add an episode for each env, along its path and by action 0."""
    for step in range(1, len(paths[0])):
        is_last, ones = ends and step == len(paths[0]) - 1, np.ones(len(paths))
        states = (np.array([path[i] for path in paths]) for i in (step - 1, step))
        buffer.add(*states, 0 * ones, total * is_last * ones, is_last * ones, [{}] * len(paths))


def read(buffer):
    episodes = Episodes(buffer)
    episodes.catch_up()
    return episodes


def test_revisits_and_loops_are_each_episodes_and_each_envs_own():
    buffer = empty(n_envs=2)
    walk(buffer, [0, 1, 2, 1, 3], [2, 2, 0, 3, 2])
    walk(buffer, [3, 1], [0, 2], ends=False)
    walk(buffer, [7, 3], [2, 0])  # the first env was reset, and the second goes on
    for episodes in (read(buffer), read(pickle.loads(pickle.dumps(buffer)))):
        assert episodes.revisits[:12].reshape(6, 2).T.tolist() == [[0, 0, 1, 0, 0, 0], [1, 0, 0, 1, 0, 1]]
        assert episodes.loops.opens.nonzero()[0].tolist() == [2]  # the others terminate, or work on a retry


def test_the_best_episodes_are_good_and_are_still_stored(monkeypatch):
    monkeypatch.setattr(module, "N_BEST", 2)
    episodes, seen = Episodes(buffer := empty(10)), []
    for total in (0, 0, 5, 1, 3, 0, 0, 0):
        walk(buffer, [0, 1, 2], total=total)
        episodes.catch_up()
        seen.append(episodes.best.tolist())
    assert seen[1:5] == [[], [4, 5], [4, 5], [4, 5, 8, 9]]
    assert (seen[-1], episodes.best_return, episodes.worst_return) == ([8, 9], 3, 0)


def test_an_endless_episode_keeps_bounded_tables_and_marks_no_overwritten_step(monkeypatch):
    monkeypatch.setattr(module, "MAX_OBSERVATIONS", 8)
    episodes, interruptions = Episodes(buffer := empty(4)), 0
    for start, end in [*((i, i + 1) for i in range(54)), (54, 48)]:
        walk(buffer, [start, end], ends=False)
        episodes.catch_up()
        interruptions += episodes.interrupted[0]
    assert (interruptions, len(episodes._running[0].stint.last_steps)) == (6, 7)
    assert (episodes.revisits.sum(), episodes.loops.opens.sum()) == (1, 0)


def test_centring_lowers_every_return_alike():
    rng, gamma, base = np.random.default_rng(0), 0.9, -2.0
    for length in (1, 4, 30):
        rewards, weights = rng.normal(size=length), gamma ** np.arange(length)
        changed = centred(rewards, np.arange(length) == length - 1, base, gamma)
        assert weights @ changed == pytest.approx(weights @ rewards - base / (1 - gamma))


def test_bounds():
    assert value_bounds([-1, 2], [-3, 5], 0.5) == (-5, 9)
    assert value_bounds([], [1], 0.5) == (0, 1)
    assert value_bounds([1], [], 1.0) == (-math.inf, math.inf)


def test_a_cost_for_each_step_becomes_one_reward_at_the_goal():
    scale, loaded = RewardScale(), RewardScale()
    scale.base = -1.0
    scale.note(-1.0, False)
    assert (scale.settle(0.75), scale.unit) == (1, 0)
    scale.note(-1.0, True)
    assert (scale.settle(0.75), scale.unit, scale.offset, scale.bounds) == (1, 3, -4, (0, 1))
    assert scale.scaled(np.float32([-1, -1]), np.array([False, True])).tolist() == [0, 1]
    scale.note(-7.0, False)
    assert (scale.settle(0.75), scale.unit, scale.bounds) == (0.5, 6, (-4, 0.5))
    loaded.load_state_dict(scale.state_dict())
    assert (loaded.unit, loaded.offset, loaded.bounds) == (6, -4, (-4, 0.5))


def test_shortfall_and_shares():
    assert [shortfall(returns, 10, 2) for returns in ([], [10], [9, 7], [2], [2, 10])] == [0, 0, 0.25, 1, 0]
    assert shortfall([3], 3, 3) == 0
    assert shares(np.array([0.299, 0.095]), 0.0).tolist() == pytest.approx([0.75, 0.25])
    assert shares(np.array([0.299, 0.095]), 0.6).tolist() == pytest.approx([0.3, 0.7])


@pytest.mark.parametrize(
    ("finds", "exploiting_return", "expected"),
    [((1, 0), 1.0, 0.0), ((0, 0), 1.0, 5 / 6), ((1, 0), 0.5, 0.6), ((1, 1), 1.0, 0.5)],
)
def test_steps_go_to_what_finds_new_pairs_and_to_exploiting_that_falls_short(
    finds, exploiting_return, expected
):
    ladder = Ladder(2, 1)
    for _ in range(300):
        ladder.start(0)
        for _ in range((20, 5)[ladder.rungs[0]]):
            ladder.step(0, finds[ladder.rungs[0]])
        ladder.finish(0, exploiting_return, 1.0, 0.0, 0.6)
    assert ladder.steps[1] / ladder.steps.sum() == pytest.approx(expected, abs=0.03)


def test_parallel_envs_start_on_different_betas():
    ladder = Ladder(3, 6)
    for env in range(6):
        ladder.start(env)
    assert np.bincount(ladder.rungs).tolist() == [2, 2, 2]


@pytest.mark.parametrize("size", [100, 24])
def test_runs_draw_every_step_equally_often_and_follow_only_true_successors(size):
    buffer, rng = empty(size, 2), np.random.default_rng(0)
    for start in range(0, 80, 20):
        walk(buffer, range(start, start + 5), range(start + 10, start + 15))
    layout, counts = (buffer.continues.ravel(), 2, 2 * buffer.pos, buffer.n_stored()), np.zeros(size)
    for _ in range(4000):
        steps, follows = draw_runs(rng.random((3, 3)), np.empty(0, np.int64), 0.0, 1, 3, 8, *layout)
        is_successor = buffer.next_keys.take(steps[:-1]) == buffer.keys.take(steps[1:])
        assert is_successor[follows[:-1]].all() and not follows[[2, 5, 7]].any()
        assert (follows[:2] == is_successor[:2]).all()
        np.add.at(counts, steps, 1)
    np.testing.assert_allclose(counts[: buffer.n_stored()], 32_000 / buffer.n_stored(), rtol=0.12)
    assert 5 in draw_runs(rng.random((1, 3)), np.array([5]), 0.0, 1, 4, 4, *layout)[0]


@pytest.mark.parametrize(
    ("merging", "rows", "places"),
    [(True, [0, 1, 0, 2, 1], [3, 0, 2]), (False, [0, 1, 2, 3, 4], [3, 0, 1, 2, 0])],
)
def test_repeats_merge_in_order_of_first_use(merging, rows, places):
    table, hashes = np.empty((3, 5), np.int64), np.array([-4, 7, 18, 7])  # all fall in one slot
    count = merge(hashes, np.array([3, 0, 1]), np.array([2, 0]), merging, table)
    assert (table[0].tolist(), table[1, :count].tolist()) == (rows, places)
