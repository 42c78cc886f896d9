"""How the candidates are measured and chosen, and that predict follows the choice."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from gym_hardexplore import make
from sb3_ext import make_agent
from sb3_ext.acting.candidates import CANDIDATES, PLAIN, RECENCY, Evidence

_, HURRIED, PLAIN_AVOIDING, HURRIED_AVOIDING, CURIOUS = CANDIDATES


def after(*rounds):
    evidence = Evidence()
    for returns in rounds:
        evidence.add_round(returns, step=1, unit=1.0)
    return evidence


def test_the_gain_and_its_error_by_hand():
    evidence = Evidence()
    evidence.add_round([1, 3, 1, None], step=10, unit=1.0)
    evidence.add_round([2, 1, 2, None], step=20, unit=1.0)
    first = 0.5**RECENCY  # its weight now
    assert evidence.gain(HURRIED) == pytest.approx((first * 2 - 1) / (first + 1))
    assert evidence.standard_error(HURRIED) == pytest.approx(((first * 2) ** 2 + 1) ** 0.5 / (first + 1))
    assert evidence.gain(PLAIN_AVOIDING) == evidence.gain(HURRIED_AVOIDING) == 0


@pytest.mark.parametrize(
    ("rounds", "with_state", "without"),
    [
        ([], PLAIN, PLAIN),
        ([[0, 1e6, 0, 0], *[[1, 1, 1, 1]] * 5], PLAIN, PLAIN),
        ([[1, 1.001, 1.001, 1.001]] * 50, PLAIN, PLAIN),
        ([[0, 1, 1, 1]] * 3, HURRIED, HURRIED),
        ([[0, 0.5, 0, 1]] * 3, HURRIED_AVOIDING, HURRIED),
        ([[1, 0, 2, 0]] * 3, PLAIN_AVOIDING, PLAIN),
        ([[0, 1, 1, 2, 3]] * 3, CURIOUS, HURRIED),
    ],
    ids=["untried", "one lucky round", "a trifle", "a tie", "each its own", "only with state", "curious"],
)
def test_the_choice(rounds, with_state, without):
    evidence = after(*rounds)
    assert (evidence.choice(), evidence.choice(has_state=False)) == (with_state, without)


def test_chance_alone_is_chosen_one_time_in_ten_and_a_worse_candidate_hardly_ever():
    draws = np.random.default_rng(0).normal(size=(400, 20, 4))
    alike, worse = (
        np.mean([after(*rounds).choice(has_state=False) == HURRIED for rounds in draws - [0, loss, 0, 0]])
        for loss in (0, 0.5)
    )
    assert alike == pytest.approx(0.1, abs=0.04) and worse < 0.01


def test_a_lucky_run_does_not_prove_a_candidate_in_a_task_with_a_rare_ruin():
    evidence, choices = Evidence(), []
    for _ in range(300):
        evidence.add_round([1, 2, 1, 1], step=1, unit=1.0, outlier_size=100.0)
        choices.append(evidence.choice())
    assert choices.index(HURRIED) > 100  # by when its gains could pay for one ruin
    assert after(*[[1, 2, 1, 1]] * 10).choice() == HURRIED


def test_old_evidence_gives_way():
    evidence, choices = Evidence(), []
    for step in range(1, 41):
        evidence.add_round([1, 2 if step <= 20 else 0.5, 1, 1], step, unit=1.0)
        choices.append(evidence.choice())
    assert (choices[19], choices[-1]) == (HURRIED, PLAIN)


def test_repeats_are_avoided_in_trials_only_once_there_has_been_one(small, noise_env):
    never, soon = noise_env(gym.spaces.Box(-1, 1, (3,))), Wage(3, True)
    assert small("dqn", never).learn(50).loop.trials.rivals == [PLAIN, HURRIED]
    assert small("dqn", soon).learn(50).loop.trials.rivals == list(CANDIDATES[:-1])


def test_the_curious_candidate_needs_a_q_novel_a_weight_for_it_and_a_long_run(small):
    def is_tried(name, steps, **settings):
        trials = small(name, Wage(3, True), **settings).trials
        trials.steps = steps
        return CURIOUS in trials.rivals

    assert is_tried("approx-rnd", 200_000)
    assert not is_tried("approx-rnd", 199_999)
    assert not is_tried("approx-rnd", 200_000, curiosity=0)
    assert not is_tried("bsp", 200_000)


class Wage(gym.Env):
    """Each step pays its number, whatever the action, until the episode ends or is cut short."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, length, ends):
        self.length, self.ends = length, ends

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        is_over = self.steps == self.length
        return 0, self.steps, is_over and self.ends, is_over and not self.ends, {}


@pytest.mark.parametrize("n_envs", [1, 3])
@pytest.mark.parametrize(
    ("length", "ends", "expected"),
    [
        (2, True, 1 + 0.75 * 2),
        (2, False, 1 + 0.75 * 2 + 0.75**2 * 2 / 0.25),
        (9, True, 1 + 0.75 * 2 + 0.75**2 * 3 + 0.75**3 * 4 + 0.75**4 * 100),
    ],
    ids=["termination", "time limit", "horizon"],
)
def test_a_trial_s_discounted_return_by_hand(small, monkeypatch, length, ends, expected, n_envs):
    model, rounds = (
        small("dqn", make_vec_env(lambda: Wage(length, ends), n_envs), gamma=0.75, trial_share=1),
        [],
    )
    monkeypatch.setattr(model.loop.main, "value_after", lambda _: 100.0)
    monkeypatch.setattr(model.evidence, "add_round", lambda returns, *_: rounds.append(returns[:-1]))
    model.learn(300)
    assert len(rounds) > 3 and np.allclose(rounds, expected)
    assert set(model.trials.returns) == {length * (length + 1) / 2}


@pytest.mark.parametrize(("steps", "horizon"), [(0, 4), (7_999, 4), (8_000, 8), (31_999, 16), (10**9, 32)])
def test_a_long_run_has_longer_trials(small, steps, horizon):
    trials = small("dqn", Wage(99, True), gamma=0.75, trial_share=1).learn(50).trials
    trials.steps, trials.ahead = steps, 0.0
    trials.begin_episodes(np.arange(1))
    assert trials.next_cut == trials.experience.ring.n_added + horizon


def test_rewards_that_vary_at_a_time_limit_leave_a_doubt(small):
    """The last two steps pay 3 and 4, which could go on for 12 or 16."""
    evidence = small("dqn", Wage(4, False), gamma=0.75, trial_share=1).learn(100).evidence
    assert evidence.outlier_size == pytest.approx(0.75**4 * 2)


@pytest.mark.parametrize("share", [0, 0.3])
def test_trials_take_their_share_of_the_steps(small, share):
    model, is_trial = small("dqn", Wage(4, True), trial_share=share), []
    model.learn(600, lambda *_: is_trial.append(model.loop.actor.playing.is_greedy.item()) or True)
    assert np.mean(is_trial) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("memory", [False, True])
@pytest.mark.parametrize("activation", [th.nn.ReLU, th.nn.Tanh])
def test_a_trial_takes_the_actions_that_predict_would(small, monkeypatch, activation, memory):
    monkeypatch.setattr("sb3_ext.replay.memories.RENEWED", 0)  # a sweep would give a trial newer carries
    layers = {"net_arch": [8], "activation_fn": activation}
    env = gym.make("OracleMDP-v0", kind="traps")
    model = small("approx-rnd", env, policy_kwargs=layers, memory=memory, trial_share=1, betas=[0.5])
    state, seen, model.trials.steps = None, set(), 200_000

    def compare(step, _):
        nonlocal state
        if trial := model.trials.running.get(0):
            with monkeypatch.context() as patch:
                patch.setattr(model.evidence, "choice", lambda has_state=True: trial.candidate)
                is_first = np.array([not model.loop.progress.n_steps[0]])
                action, state = model.predict(model._last_obs, state, is_first, deterministic=True)
            assert action == step["actions"]
            seen.add(trial.candidate)
        return True

    model.learn(500, compare)
    assert seen == set(CANDIDATES)


def leaning(small, *rounds):
    """Its plain estimate prefers action 0 by 0.05, and its hurried one action 1 by more."""
    model = small("approx-rnd", Wage(5, True))
    with th.no_grad():
        model.q_net.q_net[-1].bias[0], model.q_net.hurried.bias[1] = 0.05, 1.0
    for returns in rounds:
        model.evidence.add_round(returns, step=1, unit=1.0)
    model.loop.tune()
    return model


def reloaded(model, folder):
    model.save(folder / "model")
    return type(model).load(folder / "model", Wage(5, True)).learn(0, reset_num_timesteps=False)


def test_given_its_state_predict_avoids_repeats_in_each_episode(small, tmp_path):
    model, state, actions = reloaded(leaning(small, *[[0, 0, 1, 0]] * 3), tmp_path), None, []
    for step in range(5):
        action, state = model.predict(
            np.array([0, 0]), state, np.array([False, step == 2]), deterministic=True
        )
        actions.append(action.tolist())
    assert actions == [[0, 0], [0, 0], [0, 0], [1, 0], [0, 0]]
    with pytest.raises(ValueError, match="what predict last returned for these 1 envs"):
        model.predict(0, state)


def test_the_curious_candidate_by_hand(small, tmp_path):
    """Action 0 trails by 1 but has 0.3 * 3.5 of novelty, and a repeat costs 0.02 + 0.3 * 0.2."""
    model, state, actions = leaning(small, *[[0, 0, 0, 0, 1]] * 3), None, []
    model.policy.novelty_net.q_net[-1].bias.data[0] = 3.5
    model = reloaded(model, tmp_path)
    for step in range(4):
        action, state = model.predict(0, state, np.array([step == 0]), deterministic=True)
        actions.append(action)
    assert actions == [0, 1, 0, 1]


def test_the_policy_and_its_export_follow_the_choice_and_q_values_stay_plain(small, tmp_path):
    assert leaning(small).predict(0, deterministic=True) == (0, ())
    model = reloaded(leaning(small, *[[0, 1, 0, 1]] * 3), tmp_path)
    model.policy.save(tmp_path / "policy")
    exported = th.export.export(model.q_net, (th.zeros(1, dtype=th.int64),)).module()
    assert model.predict(0, deterministic=True) == (1, ())
    assert type(model.policy).load(tmp_path / "policy").predict(0, deterministic=True)[0] == 1
    assert exported(th.zeros(1, dtype=th.int64)).argmax() == 1
    assert model.q_values(0).argmax() == 0


def test_a_write_to_the_last_layer_reaches_predict_whichever_estimate_is_chosen(small):
    model = leaning(small, *[[0, 1, 0, 1]] * 3).learn(0)
    for action in (0, 1, 0):
        model.q_net.q_net[-1].bias.data[:] = 9 * th.eye(2)[action]
        assert model.predict(0, deterministic=True)[0] == action


def test_a_caller_without_a_state_gets_the_best_candidate_that_needs_none(small):
    model = leaning(small, *[[0, -1, 0, 1]] * 3)
    assert model.predict(0, deterministic=True)[0] == 0
    assert model.predict(0, None, np.array([True]), deterministic=True)[0] == 1


@pytest.mark.parametrize(
    ("task", "steps"), [("FrozenLake-v1", 12_000), ("MiniGrid-DoorKey-5x5-v0", 10_000), ("Taxi-v4", 20_000)]
)
def test_the_logged_greedy_return_is_what_evaluation_finds(task, steps):
    model = make_agent("approx-rnd", task, seed=100).learn(steps)
    model.logger.dump = lambda step: None
    model.dump_logs()
    (env := Monitor(make(task))).reset(seed=0)
    mean, spread = evaluate_policy(model, env, 50)
    logged = model.trials.returns
    noise = max(spread, np.std(logged)) * (1 / 50 + 1 / len(logged)) ** 0.5
    assert model.logger.name_to_value["rollout/greedy_rew_mean"] == pytest.approx(mean, abs=3 * noise)
