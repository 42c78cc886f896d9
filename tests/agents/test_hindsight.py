"""Hindsight, asked for as in Stable-Baselines3."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from sb3_ext import ApproxRNDDQN
from sb3_ext.values.scaled import draw_task_batch

HER = {"replay_buffer_class": HerReplayBuffer}


class Counter(gym.Env):
    """It counts on from a new hundred in each episode, so an observation names its episode and its step."""

    observation_space = spaces.Dict(
        {name: spaces.Box(-1, 1e4, (1,)) for name in ("observation", "achieved_goal", "desired_goal")}
    )
    action_space, count = spaces.Discrete(2), 0

    def __init__(self, goal_step=None, ends=False):
        self.goal_step, self.ends = goal_step, ends

    def look(self):
        goal = -1 if self.goal_step is None else self.count // 100 * 100 + self.goal_step
        here = np.float32([self.count])
        return {"observation": here, "achieved_goal": here, "desired_goal": np.float32([goal])}

    def reset(self, *, seed=None, options=None):
        self.count = self.count // 100 * 100 + 100
        return self.look(), {}

    def step(self, action):
        self.count += 1
        paid = self.count % 100 == self.goal_step
        return self.look(), float(paid), paid and self.ends, self.count % 100 == 5, {"count": self.count}

    def compute_reward(self, achieved, desired, infos):
        self.asked = achieved, infos
        return (achieved == desired).all(-1).astype(float)


def relabelled(model):
    """A large batch: the count reached and the goal, and the reward and termination, of each changed step."""
    model.train(1, 2000)
    main, reader = model.loop.main, model.loop.experience.reader
    main.batch.rows[:] = main.batch.next_rows[:] = 0
    places, rewards, ended = main.hindsight.relabel(main.batch)
    before, after = (reader.of_ids(ids[places]).inputs for ids in (main.batch.rows, main.batch.next_rows))
    assert th.equal(before["desired_goal"], after["desired_goal"])
    assert th.equal(before["observation"] + 1, after["observation"])
    return after["achieved_goal"].numpy().ravel(), after["desired_goal"].numpy().ravel(), rewards, ended


@pytest.mark.parametrize("n_envs", [1, 2])
@pytest.mark.parametrize(
    ("strategy", "goal_steps"),
    [("future", {3, 4, 5}), ("final", {5}), (GoalSelectionStrategy.EPISODE, {1, 2, 3, 4, 5})],
)
def test_goals_come_from_the_steps_own_episode(strategy, goal_steps, n_envs, small):
    settings = {"goal_selection_strategy": strategy, "n_sampled_goal": 3}
    model = small("dqn", make_vec_env(Counter, n_envs), buffer_size=30, replay_buffer_kwargs=settings, **HER)
    reached, goals, rewards, _ = relabelled(model.learn(40))
    assert len(goals) / 2000 == pytest.approx(0.75, abs=0.05)
    assert (goals // 100 == reached // 100).all() and set(goals[reached % 100 == 3] % 100) == goal_steps
    np.testing.assert_array_equal(rewards, reached == goals)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_a_sequence_keeps_its_goal_until_it_has_passed_a_future_one(strategy, small):
    settings = {"goal_selection_strategy": strategy, "n_sampled_goal": 1}
    model = small("dqn", Counter(), replay_buffer_kwargs=settings, **HER).learn(40)
    model.train(1, 2000)
    main, batch = model.loop.main, model.loop.main.batch
    draw_task_batch(main.objective, main.sampler, main.experience.episodes, batch)
    places, _, _ = main.hindsight.relabel(batch)
    inputs = main.experience.reader.of_ids(batch.next_rows[places]).inputs
    reached, goals = (inputs[name].numpy().ravel() for name in ("achieved_goal", "desired_goal"))
    follows = batch.follows[places[:-1]]
    assert len(places) / 2000 == pytest.approx(0.5, abs=0.06) and follows.mean() > 0.2
    np.testing.assert_array_equal(goals[:-1][follows], goals[1:][follows])
    assert (goals >= reached).all() == (strategy != "episode")


def test_only_under_hindsight_does_every_step_cost_the_hurried_estimate(small):
    for settings, cost in [({}, 0), (HER, 0.1), (HER | {"loop_cost": 0}, 0)]:
        model = small("dqn", Counter(), **{"loop_cost": 0.4} | settings).learn(40)
        np.testing.assert_allclose(model.loop.main.batch.costs, cost)


@pytest.mark.parametrize("ends", [False, True])
def test_a_new_goal_terminates_as_the_real_ones_do(ends, small):
    reached, goals, _, ended = relabelled(
        small(
            "dqn", Counter(3, ends), replay_buffer_kwargs={"goal_selection_strategy": "episode"}, **HER
        ).learn(30)
    )
    np.testing.assert_array_equal(ended, (reached == goals) & ends)


class Toll(Counter):
    """A step's toll outweighs its goal's reward. Every other episode is lost at its fourth step."""

    def step(self, action):
        observation, reward, ended, cut, info = super().step(action)
        return observation, reward - 3 * (self.count % 2), ended or self.count % 200 == 4, cut, info

    def compute_reward(self, achieved, desired, infos):
        return super().compute_reward(achieved, desired, infos) - 3 * (achieved.ravel() % 2)


NEAR = {
    "batches": lambda achieved, desired, infos: abs(achieved - desired) <= 1,
    "one answer for a batch": lambda achieved, desired, info: bool(np.linalg.norm(achieved - desired) <= 1),
    "fails on a batch": lambda achieved, desired, info: bool(abs(achieved - desired) <= 1),
}
EPISODE = {"replay_buffer_kwargs": {"goal_selection_strategy": "episode"}, **HER}


@pytest.mark.parametrize("form", NEAR)
def test_compute_terminated_decides_and_a_failure_stays_one(form, small):
    env = Toll()
    env.compute_terminated = NEAR[form]
    reached, goals, _, ended = relabelled(small("dqn", env, **EPISODE).learn(30))
    np.testing.assert_array_equal(ended, (abs(reached - goals) <= 1) | (reached % 200 == 4))


def test_a_real_success_does_not_terminate_under_another_goal(small):
    env = Toll(3, ends=True)
    env.compute_terminated = lambda achieved, desired, infos: achieved == desired
    reached, goals, _, ended = relabelled(small("dqn", env, **EPISODE).learn(30))
    np.testing.assert_array_equal(ended, reached == goals)


def test_without_it_landing_on_a_goal_terminates_whatever_that_pays(small):
    reached, goals, _, ended = relabelled(small("dqn", Toll(), **EPISODE).learn(30))
    np.testing.assert_array_equal(ended, (reached == goals) | (reached % 200 == 4))


def test_without_it_a_continuous_goal_terminates_only_once_a_real_one_has(small):
    def shifted(env):
        names, space = ("achieved_goal", "desired_goal"), env.observation_space
        return gym.wrappers.TransformObservation(env, lambda o: o | {n: o[n] + 0.5 for n in names}, space)

    reached, goals, _, ended = relabelled(small("dqn", shifted(Counter(3, True)), **EPISODE).learn(30))
    np.testing.assert_array_equal(ended, reached == goals)
    with pytest.warns(UserWarning, match="give the env compute_terminated"):
        reached, _, _, ended = relabelled(small("dqn", shifted(Toll()), **EPISODE).learn(30))
    np.testing.assert_array_equal(ended, reached % 200 == 4.5)


def test_it_learns_though_no_real_step_paid_and_leaves_the_buffer_alone(small):
    model = small("approx-rnd", Counter(), **HER).learn(30)
    stored, n_keys = pickle.dumps(model.replay_buffer), len(model.replay_buffer.keys)
    model.train(20, 32)
    assert pickle.dumps(model.replay_buffer) == stored and len(model.replay_buffer.keys) == n_keys
    assert model.reward_scale.unit == 1 and model.logger.name_to_value["train/loss"] > 0


@pytest.mark.parametrize("copies", [False, True])
def test_compute_reward_is_given_the_infos_if_asked(copies, small):
    small("dqn", env := Counter(), replay_buffer_kwargs={"copy_info_dict": copies}, **HER).learn(30)
    achieved, infos = env.asked
    assert type(infos) is (np.ndarray if copies else list)  # as from Stable-Baselines3's own buffer
    assert [info.get("count") for info in infos] == [count if copies else None for count in achieved.ravel()]


def test_every_agent_trains_saves_and_carries_on(name, small, tmp_path):
    form = [{}, {"continuous": True}, {"discrete_obs_space": True}][len(name) % 3]
    env = make_vec_env(lambda: BitFlippingEnv(4, **form), 2)
    env = VecNormalize(env, norm_obs=False) if name == "approx-rnd-thompson" else env
    model = small(name, env, **HER).learn(30)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    assert type(model).load(tmp_path / "model").predict(env.reset())[0].shape[0] == 2
    loaded = type(model).load(tmp_path / "model", env)
    loaded.load_replay_buffer(tmp_path / "buffer")
    before = loaded.policy.parameters_to_vector()
    assert (loaded.learn(10, reset_num_timesteps=False).policy.parameters_to_vector() != before).any()
    assert loaded.loop.experience.reader.passing and loaded.replay_buffer_class is HerReplayBuffer


def test_mistakes_are_named(small):
    with pytest.raises(ValueError, match="needs a Dict with 'achieved_goal'"):
        small("dqn", **HER)
    with pytest.raises(ValueError, match="did you mean 'future'"):
        small("dqn", Counter(), replay_buffer_kwargs={"goal_selection_strategy": "futur"}, **HER)
    with pytest.raises(ValueError, match="did you mean 'n_sampled_goal'"):
        small("dqn", Counter(), replay_buffer_kwargs={"n_sampled_goals": 1}, **HER)
    env = Counter()
    env.compute_reward = lambda achieved, desired, _: float((achieved == desired).all())
    with pytest.raises(ValueError, match="a finite reward for each of a batch"):
        small("dqn", env, batch_size=64, **HER).learn(30)
    env = Counter()
    env.compute_terminated = lambda achieved, desired, info: None
    with pytest.raises(ValueError, match="compute_terminated must give True or False"):
        small("dqn", env, **HER).learn(30)
    env.compute_terminated = lambda achieved, desired, info: info["count"] < 0
    with pytest.raises(ValueError, match=r"compute_terminated found no 'count'.*copy_info_dict=True"):
        small("dqn", env, **HER).learn(30)


def test_ten_bits_are_flipped():
    model = ApproxRNDDQN("MultiInputPolicy", BitFlippingEnv(10), seed=100, **HER).learn(3000)
    assert evaluate_policy(model, model.get_env(), 20)[0] > -5.5
