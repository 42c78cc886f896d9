"""What is read from the buffer, the scale of its rewards, and the betas' shares, all worked out by hand."""

import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from sb3_ext.acting.betas import BetaScheduler, payoff, shares, shortfall
from sb3_ext.acting.plans import Progress
from sb3_ext.agents.config import Config
from sb3_ext.compiled.hashing import Random
from sb3_ext.replay import episodes as module
from sb3_ext.replay.batch import Batch, merge_rows
from sb3_ext.replay.buffer import TransitionBuffer
from sb3_ext.replay.episodes import Episodes
from sb3_ext.replay.samplers import Sampler, draw_sequences
from sb3_ext.values.reward_scale import RewardScale, centred, value_bounds

NONE = [math.inf, -math.inf]  # the extremes of no rewards


def empty(size=100, n_envs=1):
    return TransitionBuffer(size, spaces.Discrete(999), spaces.Discrete(2), "cpu", n_envs)


def walk(buffer, *paths, total=0.0, ends=True):
    """Add an episode for each env, along its path and by action 0."""
    for step in range(1, len(paths[0])):
        is_last, ones = ends and step == len(paths[0]) - 1, np.ones(len(paths))
        states = (np.array([path[i] for path in paths]) for i in (step - 1, step))
        buffer.add(*states, 0 * ones, total * is_last * ones, is_last * ones, [{}] * len(paths))


def read(buffer):
    episodes = Episodes(buffer.ring, interrupts=True)
    episodes.catch_up()
    return episodes


def test_revisits_and_loops_are_each_episodes_and_each_envs_own():
    buffer = empty(n_envs=2)
    walk(buffer, [0, 1, 2, 1, 3], [2, 2, 0, 3, 2])
    walk(buffer, [3, 1], [0, 2], ends=False)
    walk(buffer, [7, 3], [2, 0])  # the first env was reset, and the second goes on
    for episodes in (read(buffer), read(pickle.loads(pickle.dumps(buffer)))):
        assert episodes.revisits[:12].reshape(6, 2).T.tolist() == [[0, 0, 1, 0, 0, 0], [1, 0, 0, 1, 0, 1]]


def test_the_best_episodes_are_good_and_are_still_stored(monkeypatch):
    monkeypatch.setattr(module, "N_BEST", 2)
    episodes, seen = read(buffer := empty(10)), []
    for total in (0, 0, 5, 1, 3, 0, 0, 0):
        walk(buffer, [0, 1, 2], total=total)
        episodes.catch_up()
        seen.append(episodes.best.tolist())
    assert seen[1:5] == [[], [4, 5], [4, 5], [4, 5, 8, 9]]
    assert (seen[-1], episodes.best_return, episodes.worst_return) == ([8, 9], 3, 0)


def test_an_endless_episode_is_interrupted_and_marks_no_overwritten_step():
    episodes, interruptions = read(buffer := empty(4)), 0
    for start, end in [*((i, i + 1) for i in range(454)), (454, 448)]:
        walk(buffer, [start, end], ends=False)
        episodes.catch_up()
        interruptions += episodes.is_interrupted[0]
    assert (interruptions, episodes.revisits.sum(), episodes.opens_loop.sum()) == (2, 0, 0)


def test_centring_lowers_every_return_alike():
    rng, gamma, base = np.random.default_rng(0), 0.9, -2.0
    for length in (1, 4, 30):
        rewards, weights = rng.normal(size=length), gamma ** np.arange(length)
        changed = [centred(reward, step == length - 1, base, gamma) for step, reward in enumerate(rewards)]
        assert weights @ changed == pytest.approx(weights @ rewards - base / (1 - gamma))


def test_bounds():
    assert value_bounds([-1, 2], [-3, 5], 0.5) == (-5, 9)
    assert value_bounds([], [1], 0.5) == (0, 1)
    assert value_bounds([1], [], 1.0) == (-math.inf, math.inf)


def test_a_cost_for_each_step_becomes_one_reward_at_the_goal():
    scale, loaded = RewardScale(), RewardScale()
    scale.base, scale.max_ratio = -1.0, 10  # so that a cost of 7 is no outlier
    scale.note([[-1.0, -1.0], NONE], 1.0, (1.0, 0.0))
    assert (scale.settle(0.75), scale.unit) == (1, 0)
    scale.note([NONE, [-1.0, -1.0]], 1.0, (1.0, 0.0))
    assert (scale.settle(0.75), scale.unit, scale.offset, scale.bounds) == (1, 3, -4, (0, 1))
    scale.note([[-7.0, -1.0], NONE], 1.0, (1.0, 0.0))
    assert (scale.settle(0.75), scale.unit, scale.bounds) == (0.5, 6, (-4, 0.5))
    loaded.load_state_dict(scale.state_dict())
    assert (loaded.unit, loaded.offset, loaded.bounds) == (6, -4, (-4, 0.5))


def scheduler_of(n_betas, n_envs, total=0.0):
    """Its episodes all earn ``total``, where the best has earned 1 and the worst 0."""
    episodes = SimpleNamespace(
        returns=np.full(n_envs, total), is_done=[True], best_return=1.0, worst_return=0.0
    )
    config = Config(betas=range(n_betas, 0, -1))
    experience = SimpleNamespace(episodes=episodes, config=config, n_envs=n_envs)
    return BetaScheduler(experience, Progress(n_envs), SimpleNamespace(forced_tries=0))


def test_shortfall_and_shares():
    assert [shortfall(returns, 10, 2) for returns in ([], [10], [9, 7], [2], [2, 10])] == [0, 0, 0.25, 1, 0]
    assert shortfall([3], 3, 3) == 0
    assert shares(np.array([0.9, 0.3]), 0.0).tolist() == pytest.approx([0.75, 0.25], abs=0.02)
    assert shares(np.array([0.9, 0.3]), 0.6).tolist() == pytest.approx([0.3, 0.7], abs=0.02)
    exploring, exploiting = shares(np.zeros(2), 0.0)
    assert 0 < exploring < exploiting and exploring + exploiting == pytest.approx(1)


@pytest.mark.parametrize(
    ("finds", "exploiting_return", "expected"),
    [
        ((1, 0), 1.0, 0.0),
        ((0, 0), 1.0, shares(np.zeros(2), 0.0)[1]),
        ((1, 0), 0.5, Config.exploit_share),
        ((1, 1), 1.0, 0.5),
    ],
)
def test_steps_go_to_what_finds_new_pairs_and_to_exploiting_that_falls_short(
    finds, exploiting_return, expected
):
    scheduler, envs = scheduler_of(2, 1, exploiting_return), np.arange(1)
    for _ in range(300):
        scheduler.begin_episodes(envs)
        scheduler.progress.n_steps[0] = length = (20, 5)[scheduler.places[0]]
        scheduler.progress.n_finds[0] = length * finds[scheduler.places[0]]
        scheduler.end_episodes(envs)
    assert scheduler.steps[1] / scheduler.steps.sum() == pytest.approx(expected, abs=0.03)


def test_payoff_by_hand():
    assert [payoff(n_better, 19, 0.2) for n_better in (0, 1, 5)] == pytest.approx([0.25, 0.5, 1])
    assert payoff(0, 4, 0.2) == payoff(0, 999, 0) == 1


@pytest.mark.parametrize(("wanted", "least", "most"), [(Config.exploit_payoff, 0.05, 0.3), (0, 0.57, 0.63)])
def test_exploiting_that_earns_nothing_gives_up_most_of_its_claim(wanted, least, most):
    scheduler, envs = scheduler_of(2, 1, 0.0), np.arange(1)
    scheduler.progress.n_steps[0], scheduler.config.exploit_payoff = 10, wanted
    for _ in range(1000):
        scheduler.begin_episodes(envs)
        scheduler.progress.n_finds[0] = 10 * (scheduler.places[0] == 0)
        scheduler.end_episodes(envs)
    assert least < scheduler.steps[1] / scheduler.steps.sum() < most


def test_parallel_envs_start_on_different_betas():
    scheduler = scheduler_of(3, 6)
    scheduler.begin_episodes(np.arange(6))
    assert np.bincount(scheduler.places).tolist() == [2, 2, 2]


@pytest.mark.parametrize("size", [100, 24])
def test_sequences_draw_every_step_equally_often_and_follow_only_true_successors(size):
    buffer, sampler, batch = (
        empty(size, 2),
        Sampler(random=Random(0), length=3),
        Batch(8, 1, np.array([0, 2])),
    )
    for start in range(0, 80, 20):
        walk(buffer, range(start, start + 5), range(start + 10, start + 15))
    ring, episodes, counts = buffer.ring, read(buffer), np.zeros(size)
    for _ in range(4000):
        draw_sequences(sampler, episodes, batch)
        is_successor = ring.next_observations[batch.indices[:-1]] == ring.observations[batch.indices[1:]]
        assert is_successor[batch.follows[:-1]].all() and not batch.follows[[2, 5, 7]].any()
        assert (batch.follows[:2] == is_successor[:2]).all()
        np.add.at(counts, batch.indices, 1)
    np.testing.assert_allclose(counts[: ring.n_stored], 32_000 / ring.n_stored, rtol=0.12)


def test_endings_are_led_up_to_and_marked_lucky_until_they_are_overwritten():
    buffer, batch = empty(24, 2), Batch(6, 1, np.array([0, 2]))
    sampler = Sampler(random=Random(0), length=3, ending_fraction=0.5, is_unbiased=True)
    walk(buffer, range(6), range(10, 16))
    episodes, drawn = read(buffer), set()
    for _ in range(20):
        draw_sequences(sampler, episodes, batch)
        drawn.add(tuple(batch.indices[:3]))
        assert batch.lucky.tolist() == [True] * 3 + [False] * 3
    assert drawn == {(4, 6, 8), (5, 7, 9)}
    walk(buffer, range(20, 31), range(40, 51), ends=False)
    episodes.catch_up()
    draw_sequences(sampler, episodes, batch)
    assert not batch.lucky.any()


@pytest.mark.parametrize(
    ("merges", "rows", "ids"),
    [(True, [0, 1, 0, 2, 1, 0], [8, -4, 20]), (False, range(6), [8, -4, 8, 20, -4, 8])],
)
def test_repeats_merge_in_order_of_first_use(merges, rows, ids):
    batch = Batch(3, 1, np.array([0, 2]))
    batch.merges, batch.rows[:], batch.next_rows[:] = merges, [8, -4, 8], [20, -4, 8]  # all fall in one slot
    merge_rows(batch)
    assert ([*batch.rows, *batch.next_rows], batch.ids[: batch.n_ids].tolist()) == (list(rows), ids)
    assert batch.n_acted == batch.rows.max() + 1
