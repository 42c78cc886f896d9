"""Targets worked out by hand: first the pure functions, then what each agent really regresses on."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.logger import Logger

from sb3_ext import Bonus, BonusDQN
from sb3_ext.acting.actor import remember
from sb3_ext.agents.registry import AGENTS
from sb3_ext.replay.batch import Backup, Batch
from sb3_ext.values import targets
from sb3_ext.values.targets import Steps

TARGET = th.tensor([[[1.0, 5.0, 3.0], [7.0, 0.0, 2.0]]])  # one row, two members
ONLINE = th.tensor([[[9.0, 0.0, 8.5], [0.0, 4.0, 0.0]]])


LEGAL, HEAD = th.ones(1, 3, dtype=th.bool), [0, 3]


def test_the_best_value():
    assert targets.best_value(TARGET, TARGET, LEGAL, HEAD).tolist() == [[5, 7]]
    assert targets.best_value(TARGET, ONLINE, LEGAL, HEAD).tolist() == [[1, 0]]
    assert targets.best_value(TARGET, TARGET, th.tensor([[False, False, True]]), HEAD).tolist() == [[3, 2]]
    assert targets.best_value(TARGET, TARGET, LEGAL, [0, 2, 3]).tolist() == [[4, 4.5]]


def test_taken_is_the_mean_of_the_heads():
    assert targets.taken(th.cat([TARGET, ONLINE]), th.tensor([[2], [1]])).tolist() == [[3, 2], [0, 4]]
    assert targets.taken(TARGET, th.tensor([[0, 2]])).tolist() == [[2, 4.5]]


def test_without_gaps_gives_each_choice_beside_the_other_heads_best():
    assert targets.without_gaps(TARGET, 0.5).tolist() == [[[3, 5, 4], [7, 3.5, 4.5]]]
    assert targets.with_best_of_others(TARGET, [0, 2, 3]).tolist() == [[[2, 4, 4], [4.5, 1, 4.5]]]


# Three steps along states 0, 1, 2, 3, always by the first action. The last ends the episode.
RUN_VALUES = th.tensor([[[0.0, 0.0]], [[2.0, 4.0]], [[6.0, 2.0]], [[50.0, 50.0]]])


def run(last_reward, **more):
    rewards, discounts = th.tensor([[1.0], [0.0], [last_reward]]), th.tensor([0.5, 0.5, 0.0])
    given = th.arange(3), th.arange(1, 4), th.zeros(3, 1, dtype=th.long), rewards, discounts
    follows, legal = th.tensor([True, True, False]), th.ones(3, 2, dtype=th.bool)
    return Steps([0, 2], *given, follows, th.zeros(3, 2), th.zeros(3), th.ones(3, 1), legal, legal)._replace(
        **more
    )


@pytest.mark.parametrize(
    ("steps", "settings", "expected"),
    [
        (run(22.0), {}, [1 + 4.5 / 2, (6 + 22) / 4, 22]),  # good news lifts the taken action over the best
        (run(-10.0), {}, [1 + 4 / 2, 2 / 2, -10]),  # bad news stops at the next best action
        (run(22.0, follows=th.tensor([False, True, False])), {}, [1 + 4 / 2, 7, 22]),
        (run(-10.0, optimism=th.tensor([[3.0, 0], [0, 4], [9, 9]])), {}, [1 + 5.5 / 2, (2 + 4) / 2, -10]),
        # The third step's action is the greedy one. The second's is not: it falls 2 short of V.
        (run(22.0), {"unbiased": True}, [1 + (4 + 0.2 * 5) / 2, (6 + 0.5 * 16) / 2, 22]),
        (run(-10.0), {"unbiased": True}, [1 + (4 - 0.2 * 3) / 2, (6 - 0.5 * 16) / 2, -10]),
        (run(22.0), {"unbiased": True, "high": 5.0}, [1 + (4 + 0.2 * 4.5) / 2, (5 + 0.5 * 16) / 2, 22]),
        (run(22.0), {"unbiased": True, "imitation": 0.5}, [1 + (4 + 0.2 * 5 + 0.5 * 3) / 2, 7, 22]),
        (run(22.0, costs=th.tensor([0, 0, 0.5])), {"unbiased": True}, [1 + (4 + 0.2 * 2.25) / 2, 4.25, 11]),
    ],
)
def test_targets_along_a_run(steps, settings, expected):
    backup = Backup(trace=0.5, cut_trace=0.2, hurried=0, **settings)
    if backup.unbiased:
        wanted = targets.unbiased_targets(
            targets.read(RUN_VALUES, RUN_VALUES, steps, False), steps, backup, 3
        )
    else:
        wanted = targets.optimistic_targets(RUN_VALUES, RUN_VALUES, steps, backup, 3)
    assert wanted[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("steps", "backup", "expected"),
    [
        (run(6.5), Backup(), (9 + 1 + 0.25) / 3),  # y is 3, 3 and 6.5, and Q is 0, 2 and 6
        (run(6.5), Backup(huber=True), (2.5 + 0.5 + 0.125) / 3),
        (run(6.5), Backup(advantage_coef=0.5), (9 + 0 + 0.25) / 3),
        (run(-1.0, costs=th.tensor([1 / 3, 0, 0.5])), Backup(unbiased=True, hurried=0), 1.0),
        (run(6.5, masks=th.tensor([[0.0], [1], [1]])), Backup(), 1.25 / 3),
    ],
)
def test_losses(steps, backup, expected):
    assert targets.mean_loss(RUN_VALUES, RUN_VALUES, steps, backup).item() == pytest.approx(expected)


class Table(Bonus):
    """b(s, a) = (s + 1) * (1, 10)[a]."""

    def forward(self, observations):
        return (observations + 1) * th.tensor([1.0, 10.0])

    def update(self, observations, actions, next_observations):
        pass


class StateTable(Table):
    state_only = True

    def forward(self, observations):
        return observations + 1


@pytest.fixture
def line(noise_env):
    env = noise_env(gym.spaces.Box(0, 9, (1,)))
    env.action_space = gym.spaces.Discrete(2)
    return env


ONE_VALUE = {
    "BonusDQN": {"two_values": False, "bootstrap_coef": 0.0, "reward_coef": 0.0},
    "BootstrappedDQN": {"bounded": False, "reward_noise": 0.0},
}


def family(name):
    return AGENTS[name].load_class().FAMILY


def set_q(model, values):
    """Make every member's online and target Q this constant."""
    with th.no_grad():
        for parameter in model.policy.parameters():
            parameter.zero_()
        for network in (model.q_net, model.q_net_target):
            network.q_net[-1].bias += th.tensor(values)


def first_target(model, steps, q=(2.0, 2.0)):
    """Store steps of (action, reward, ending) along states 0, 1, ...; return the first's target by member."""
    buffer = model.replay_buffer
    for state, (action, reward, ending) in enumerate(steps):
        pair = np.float32([[state]]), np.float32([[state + 1]])
        info = {"TimeLimit.truncated": ending == "truncated"}
        buffer.add(*pair, np.array([action]), np.array([reward]), np.array([bool(ending)]), [info])
    model.set_logger(Logger(None, []))
    model.train(0)
    value = model.loop.main
    value.fill(batch := Batch(200, model.config.n_members, value.heads))
    given = {name: th.tensor(getattr(batch, name)) for name in Steps._fields[1:]}
    values = th.tensor(q).expand(batch.n_ids, model.config.n_members, 2)
    errors = targets.optimistic_errors(values, values, Steps([0, 2], **given), value.backup, 1)
    return q[steps[0][0]] - errors[batch.indices.argmin()].numpy()


@pytest.mark.parametrize(("ending", "expected"), [("truncated", 2.8), ("terminated", 1.0), (None, 2.8)])
def test_only_a_real_ending_stops_the_bootstrap(name, small, line, ending, expected):
    model = small(name, line, gamma=0.9, **ONE_VALUE[family(name)])
    assert first_target(model, [(0, 1.0, ending)]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1 + 0.5 * 4),
        ({"advantage_coef": 0.5}, 3 - 0.5 * (4 - 2)),
        ({"bootstrap_coef": 0.1}, 1 + 0.5 * (4 + 0.1 * 20)),
        ({"reward_coef": 0.1}, 3 + 0.1 * 1),
        ({"action_coef": 5.0}, 3),
        ({"bonus": StateTable, "reward_coef": 0.1}, 3 + 0.1 * 2),
        ({"n_steps": 2}, 1 + 0.5 * 6 + 0.25 * 4),
        ({"n_steps": 2, "reward_coef": 0.1}, 5 + 0.1 * (1 + 0.5 * 20)),
        ({"n_steps": 2, "bootstrap_coef": 0.1}, 4 + 0.25 * (4 + 0.1 * 30)),
        ({"n_steps": 5, "reward_coef": 0.1}, 4 + 0.25 * 8 + 0.1 * (1 + 0.5 * 20 + 0.25 * 3)),
    ],
)
@pytest.mark.parametrize("double_q", [True, False])
def test_each_coefficient_changes_its_own_term(line, settings, expected, double_q):
    off = {
        "action_coef": 0,
        "bootstrap_coef": 0,
        "reward_coef": 0,
        "advantage_coef": 0,
        "scale_with_reward": False,
    }
    model = BonusDQN(
        "MlpPolicy",
        line,
        gamma=0.5,
        double_q=double_q,
        **{"bonus": Table, "two_values": False} | off | settings,
    )
    steps = [(0, 1.0, None), (1, 6.0, None), (0, 8.0, "terminated"), (0, 99.0, None)]
    assert first_target(model, steps, q=(2.0, 4.0)) == pytest.approx(expected)


def test_each_member_sees_its_own_noise_on_every_step_of_a_window(small, line):
    model = small("ensemble-rlsvi", line, gamma=0.5, n_steps=2, reward_noise=1.0, bounded=False)
    wanted = first_target(model, [(0, 1.0, None), (0, 2.0, "terminated")])
    noise = model.replay_buffer.noise[:2, 0]
    assert wanted == pytest.approx(2 + noise[0] + 0.5 * noise[1], abs=1e-5)
    assert len(set(wanted.tolist())) == 3


def test_acting_adds_the_bonus_and_takes_off_repeats(line, scores):
    model = BonusDQN("MlpPolicy", line, Table, two_values=False, action_coef=0.5, loop_penalty=0.25)
    set_q(model, (9.0, 1.0))
    model.loop.refresh()
    model.loop.tune()
    assert scores(model, [[1]]).tolist() == [[10, 11]]
    assert model.predict(np.float32([1]), deterministic=True)[0] == 0
    for _ in range(2):
        remember(model.loop.actor, 0)
    untried, tried = np.concatenate([scores(model, [[1]]) for _ in range(200)]).T
    assert (untried == 10).all() and tried.mean() == pytest.approx(11 - 2 * 0.25, abs=0.03)
    assert 10 < tried.min() < tried.max() - 0.05 and tried.max() < 11  # the count is jittered
    model.loop.begin_episodes(np.array([0]))
    assert scores(model, [[1]]).tolist() == [[10, 11]]
