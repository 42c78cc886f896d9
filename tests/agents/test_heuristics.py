"""Each aid acts where it should, and nowhere that it could change the best policy."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_ext.acting.actor import Actor
from sb3_ext.acting.overrides import ExplorationOverrides, choose, note_steps
from sb3_ext.acting.plans import Progress
from sb3_ext.compiled.hashing import Random
from sb3_ext.observations.ranges import InputRanges
from sb3_ext.observations.scaling import scaler_for
from sb3_ext.replay.batch import Backup, Batch
from sb3_ext.replay.buffer import TransitionBuffer
from sb3_ext.replay.episodes import Episodes
from sb3_ext.replay.samplers import Sampler
from sb3_ext.values import targets
from sb3_ext.values.reward_scale import RewardScale, centre_of
from sb3_ext.values.scaled import TaskObjective, draw_task_batch
from sb3_ext.values.targets import Steps


def stored(steps, size=100):
    """Episodes that have read these (observation, action, reward, next observation, terminated)."""
    buffer = TransitionBuffer(size, spaces.Discrete(99), spaces.Discrete(3), "cpu")
    for state, action, reward, after, terminated in steps:
        buffer.add(*(np.array([part]) for part in (state, after, action, reward, terminated)), [{}])
    episodes = Episodes(buffer.ring, interrupts=True)
    episodes.catch_up()
    return episodes


@pytest.mark.parametrize(
    ("steps", "opens"),
    [
        ([(0, 0, 0, 1, 0), (1, 0, 0, 2, 0), (2, 0, 0, 1, 0), (1, 1, 0, 1, 0)], [0, 1, 0, 1]),
        ([(0, 0, 0, 1, 0), (1, 0, 0, 1, 1), (2, 0, 0, 0, 0)], [0, 0, 0]),
    ],
    ids=["loops", "terminating"],
)
def test_a_step_costs_if_its_episode_comes_back_to_where_it_began(steps, opens):
    episodes, batch = stored(steps), Batch(100, 1, np.array([0, 3]))
    draw_task_batch(TaskObjective(unit=1, loop_cost=1), Sampler(random=Random(0)), episodes, batch)
    assert batch.costs[np.unique(batch.indices, return_index=True)[1]].tolist() == opens


@pytest.mark.parametrize("repeats", [True, False])
def test_only_the_hurried_estimate_is_shown_luck_out_of_proportion(repeats):
    """One step in ten pays 5, and those are the best episodes."""
    episodes = stored([(0 if repeats else step, 0, 5.0 * (step % 10 == 0), 98, True) for step in range(90)])
    sampler = Sampler(random=Random(0), best_fraction=0.5, may_pick_by_outcome=True)
    draw_task_batch(TaskObjective(unit=1), sampler, episodes, batch := Batch(8000, 2, np.array([0, 3])))
    plain, hurried = (batch.rewards * batch.masks).sum(0) / batch.masks.sum(0)
    assert plain == pytest.approx(0.5, abs=0.06)
    assert hurried == pytest.approx(0.5 + 4.5 * (0.25 if repeats else 0.5), abs=0.1)


def test_the_plain_target_bears_no_cost_and_imitates_nothing():
    """A first step on a loop is followed by one that was not greedy, and paid 3 where 1 was expected."""
    values, legal = th.tensor([1.0, 0.0]).expand(2, 2, 2), th.ones(2, 2, dtype=th.bool)
    given = th.arange(2), th.tensor([1, 1]), th.tensor([[0], [1]]), th.tensor([[0.0], [3.0]]).expand(2, 2)
    rest = th.tensor([0.5, 0]), th.tensor([True, False]), th.zeros(2, 2), th.tensor([0.2, 0]), th.ones(2, 2)
    backup = Backup(unbiased=True, hurried=1, imitation=0.5)
    steps = Steps([0, 2], *given, *rest, legal, legal)
    wanted = targets.unbiased_targets(targets.read(values, values, steps, False), steps, backup, 2)
    assert wanted[0].tolist() == pytest.approx([0.5, 0.8 * 0.5 * (1 + 0.5 * 2)])


def test_favoured_runs_draw_no_lucky_outcome_more_often(small):
    """One step in ten leads to a rare state, which replay over distinct pairs favours."""
    env = gym.make("FrozenLake-v1")
    model = small("bsp", env, learning_starts=999, buffer_size=999).learn(1)
    model.replay_buffer.reset()
    for after in np.random.default_rng(0).permutation([1, *[2] * 9] * 40):
        for step in ((0, after, 0, 0, False), (after, 3, 0, after == 1, True)):
            model.replay_buffer.add(*(np.array([part]) for part in step), [{}])
    model.distinct_fraction = 1.0
    model.train(1, 20_000)
    drawn = model.loop.explorer.batch.indices
    reached = model.replay_buffer.next_observations.ravel()[drawn]
    assert (reached == 1).sum() / (reached < 3).sum() == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("behaviour", [0, 1])
def test_the_right_values_are_a_fixed_point_whichever_action_comes_next_and_however_it_turns_out(behaviour):
    """State 0 leads to state 1, where action 0 pays 2 and action 1 pays 5 or -4."""
    q_values = th.tensor([[[1.0, 1.0]], [[2.0, 0.5]]])
    outputs = q_values - 4 * (q_values.amax(2, keepdim=True) - q_values)
    backup = Backup(advantage_coef=0.8, unbiased=True, trace=0.9, cut_trace=0.4)
    errors = []
    for reward in [(2.0, 2.0), (5.0, -4.0)][behaviour]:
        rows, actions, rewards = th.arange(2), th.tensor([[0], [behaviour]]), th.tensor([[0.0], [reward]])
        given = rows, th.tensor([1, 1]), actions, rewards, th.tensor([0.5, 0]), th.tensor([True, False])
        legal = th.ones(2, 2, dtype=th.bool)
        steps = Steps([0, 2], *given, th.zeros(2, 2), th.zeros(2), th.ones(2, 1), legal, legal)
        errors.append(targets.unbiased_errors(targets.read(outputs, outputs, steps, False), steps, backup, 2))
    th.testing.assert_close(sum(errors), th.zeros(2, 1))
    th.testing.assert_close(targets.without_gaps(outputs, 0.8), q_values)


def test_outputs_beyond_the_linear_range_expand_smoothly():
    outputs = th.tensor([3.0, -2, -3, 5, -1000, 1000], requires_grad=True)
    values = targets.expanded(outputs, -2, 4)
    assert values[:4].tolist() == pytest.approx([3, -2, -1 - np.e, 3 + np.e]) and values.isfinite().all()
    slopes = th.autograd.grad(values[:4].sum(), outputs)[0]
    th.testing.assert_close(slopes[:4], targets.steepness(values, -2, 4)[:4])
    assert th.equal(targets.expanded(outputs, -th.inf, th.inf), outputs)


def scale_after(steps):
    episodes, scale = stored(steps), RewardScale()
    scale.note(episodes.extremes.tolist(), episodes.smallest, episodes.stakes)
    scale.settle(0.99)
    return scale


@pytest.mark.parametrize(
    ("rewards", "unit", "is_linear"),
    [([0, 1, -4], 4, True), ([1, 0, -1e4], 4, False), ([-1e4, -2, 0], 8, False), ([1e4, -1], 1e4, True)],
)
def test_one_ruinous_loss_does_not_set_the_unit(rewards, unit, is_linear):
    scale = scale_after([(state, 0, reward, 98, True) for state, reward in enumerate(rewards)])
    assert (scale.unit, scale.linear_range == (-np.inf, np.inf)) == (unit, is_linear)


@pytest.mark.parametrize(
    ("prizes", "n_later", "unit"),
    [([0], 0, 4), ([0, 0, 0], 0, 4), ([0] * 5, 40, 1e4), ([7], 20, 1e4), ([7], 40, 4), ([7, 8], 40, 1e4)],
    ids=["luck", "a run of luck", "changed", "perhaps a goal", "never again", "reached twice"],
)
def test_a_huge_reward_sets_the_unit_unless_it_proves_to_be_an_outlier(prizes, n_later, unit):
    usual = [(state, 0, 1.0, 98, True) for state in (0, 1, 0)]
    lucky = [(state, 0, 1e4, 98, True) for state in prizes]
    scale = scale_after([*usual, *lucky, *[usual[1]] * n_later])
    assert (scale.unit, scale.linear_range[1] < np.inf) == (unit, unit == 4)


@pytest.mark.parametrize("gamma", [0.5, 0.99, 0.999])
@pytest.mark.parametrize("outlier", [-1e4, 1e4])
def test_an_outlier_leaves_the_ordinary_rewards_sum_on_the_linear_scale(gamma, outlier):
    scale = scale_after([(0, 0, reward, 0, False) for reward in (1.0, 1.0, 1.0, outlier)])
    scale.settle(gamma)
    low, high = scale.unit * np.array(scale.linear_range)
    assert -np.inf < low and min(-low, high) >= 1 / (1 - gamma) - 1e-6


def test_without_compression_an_outlier_sets_the_unit(small):
    env = gym.make("OracleMDP-v0", kind="jackpot", mapping_seed=3)
    model = small("dqn", env, compress_outliers=False, train_freq=1000, seed=3).learn(4000)
    assert model.reward_scale.unit >= model.replay_buffer.rewards.max() > 100


@pytest.mark.parametrize(
    ("rewards", "ended", "base"),
    [
        ([0, 9, 9], [0, 1, 1], 0),
        ([-2, -2], [0, 0], -2),
        ([-2, 9], [0, 1], -2 / 1.5),
        ([3, 9], [0, 1], 3),
        ([9], [1], 0),
    ],
)
def test_the_centre_comes_from_steps_that_go_on(rewards, ended, base):
    assert centre_of(np.array(rewards, float), np.array(ended, bool), 0.5) == pytest.approx(base)


def actor_of(buffer):
    """One that prefers the first of two actions in state 0."""
    actor = Actor(1, np.array([0, 2]), Random(0))
    actor.states[0] = buffer.identify(np.array([0]))[0][1]
    return actor, ExplorationOverrides(actor, Progress(1))


def step(buffer, action, after=0):
    buffer.add(*(np.array([part]) for part in (0, after, action, 0, False)), [{}])


@pytest.mark.parametrize(("tries", "action"), [((71, 29), 1), ((70, 30), 0), ((1, 0), 1)])
def test_an_action_is_forced_while_it_has_few_of_its_states_tries(tries, action):
    buffer = TransitionBuffer(100, spaces.Discrete(2), spaces.Discrete(2), "cpu")
    for taken in np.repeat([0, 1], tries):
        step(buffer, taken)
    actor, overrides = actor_of(buffer)
    actor.exploring.surveys[0], overrides.forced_tries = True, 3.0
    choose(actor, overrides, buffer.ring, 0.0)
    assert actor.actions.item() == action


def test_an_action_is_held_only_once_none_has_had_an_effect_and_until_one_does():
    buffer = TransitionBuffer(100, spaces.Discrete(2), spaces.Discrete(2), "cpu")
    actor, overrides = actor_of(buffer)
    actor.exploring.explores[0] = True

    def hold_after(*steps):
        for each in steps:
            step(buffer, *each)
            note_steps(actor, overrides, buffer.ring)
        choose(actor, overrides, buffer.ring, 0.0)
        return overrides.steps_left.item()

    assert hold_after([0], [0]) == 0
    assert hold_after([1]) - 1 == hold_after([actor.actions.item()])
    assert hold_after([actor.actions.item(), 1]) == 0
    lengths = np.array([hold_after([0, 1], [0], [1]) for _ in range(3000)])
    tails = [np.mean(lengths >= factor * lengths.min()) for factor in (2, 10)]
    assert lengths.min() > 1 and tails == pytest.approx([1 / 2, 1 / 10], abs=0.025)


@pytest.mark.parametrize("agent", ["approx-rnd", "bsp"])
def test_an_episode_that_never_ends_still_changes_how_it_explores(small, agent):
    model = small(agent, gym.make("OracleMDP-v0", kind="endless"), train_freq=50).learn(1010)
    assert (model.beta_scheduler.steps > 0).all() and (agent == "approx-rnd" or model.turns.taken > 1)


@pytest.mark.parametrize("is_dict", [False, True])
def test_an_entry_is_scaled_afresh_only_when_it_proves_far_off(is_dict):
    space, ranges = spaces.Box(-np.inf, np.inf, (4,)), InputRanges()
    scaler = scaler_for(spaces.Dict(x=space) if is_dict else space, 1.0)

    def given(*rows):
        return {"x": th.tensor(rows)} if is_dict else th.tensor(rows)

    ranges.fit(scaler, given([0.0, 0, 0, 0], [0, 0, 0, 0], [500, 0, 0, 0]))
    assert not ranges.follow(scaler, given([2000.0, 0, 0, 100]))
    copy = InputRanges()
    copy.load_state_dict(ranges.state_dict())
    assert copy.follow(scaler, given([0.0, 1, 1e6, 0]))
    scaled = scaler(given([500.0, 1, 1e6, 500]))
    th.testing.assert_close(*[(scaled["x"] if is_dict else scaled)[0, part] for part in ([0] * 4, range(4))])


def test_retries_do_not_lead_an_exploiting_episode_astray(small):
    model = small("approx-rnd", gym.make("DeepSea-v0", size=3), betas=(2.0, 1.0), buffer_size=900).learn(900)
    assert model.discovery.has_stalled

    def beta_at(place):
        model.beta_scheduler.places[0] = place
        model.loop.tune()
        return model.loop.actor.exploring.betas[0]

    assert beta_at(0) == 2.0 and 0 < beta_at(1) < 0.5
    model.forced_tries = 0
    assert (beta_at(0), beta_at(1)) == (2.0, 1.0)
