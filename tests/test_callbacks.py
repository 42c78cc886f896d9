import pickle

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C, DQN, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from sb3_ext import UniqueStateVisitCallback


class Counter(gym.Env):
    """Counts 0, 1, 2, 3 whatever the action. With ``drift``, each episode starts 10 higher."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, offset=0, drift=0, ids=False, as_dict=False):
        self.start, self.drift, self.ids, self.as_dict = offset - drift, drift, ids, as_dict
        box = gym.spaces.Box(0, 1e6, (1,), np.float32)
        self.observation_space = gym.spaces.Dict({"x": box}) if as_dict else box

    def reset(self, *, seed=None, options=None):
        self.start += self.drift
        self.state = self.start
        return self._observe()

    def step(self, action):
        self.state += 1
        observation, info = self._observe()
        return observation, 0.0, self.state == self.start + 3, False, info

    def _observe(self):
        # float64, unlike the space: a terminal observation is the only one that SB3 does not convert.
        observation = np.array([self.state], np.float64)
        return {"x": observation} if self.as_dict else observation, {
            "state_id": self.state
        } if self.ids else {}


def walk(env, steps, visits=None, policy="MlpPolicy"):
    visits = visits or UniqueStateVisitCallback()
    model = DQN(policy, env, learning_starts=10**6, train_freq=1, buffer_size=10, seed=0)
    return model.learn(steps, callback=visits), visits


def test_counts_the_first_terminal_and_reset_states_at_their_exact_steps():
    _, visits = walk(Counter(drift=10, ids=True), 4)
    assert visits.counts == {0: 1, 1: 1, 2: 1, 3: 1, 10: 1, 11: 1}
    assert visits.history == [(0, 1), (1, 2), (2, 3), (3, 4), (3, 5), (4, 6)]


@pytest.mark.parametrize("as_dict", [False, True])
def test_observations_name_states_when_there_is_no_id(as_dict):
    # A drift of 3 makes each terminal state the next episode's first.
    _, visits = walk(
        Counter(drift=3, as_dict=as_dict), 6, policy="MultiInputPolicy" if as_dict else "MlpPolicy"
    )
    assert list(visits.counts.values()) == [1, 1, 1, 2, 1, 1, 2]


def test_a_key_comes_before_the_id():
    _, visits = walk(Counter(ids=True), 3, UniqueStateVisitCallback(key=lambda x: int(x[0]) // 2))
    assert visits.counts == {0: 3, 1: 2}


def test_discrete_observations_reach_the_key_as_hashable_numbers():
    _, visits = walk(gym.make("FrozenLake-v1"), 50, UniqueStateVisitCallback(key=lambda state: state))
    assert 5 in visits.counts  # a hole, so only ever terminal
    assert set(visits.counts) <= set(range(16))


def test_deep_seas_blank_observation_is_no_state_and_coverage_is_logged():
    model, visits = walk(gym.make("DeepSea-v0", size=3), 299)
    assert sorted(visits.counts) == list(range(6))
    assert sum(visits.counts.values()) == 300
    assert model.logger.name_to_value["exploration/unique_states"] == 6
    assert model.logger.name_to_value["exploration/coverage"] == 1


def test_parallel_envs_behind_a_wrapper_share_one_count():
    env = VecMonitor(DummyVecEnv([lambda: Counter(0, 10, True), lambda: Counter(100, 10, True)]))
    _, visits = walk(env, 6)
    assert set(visits.counts) == {0, 1, 2, 3, 10, 100, 101, 102, 103, 110}
    assert visits.first_seen == [0, 0, 2, 2, 4, 4, 6, 6, 6, 6]


@pytest.mark.parametrize("vec_env_cls", [DummyVecEnv, SubprocVecEnv])
def test_vec_normalize_does_not_disguise_states_even_when_it_clips(vec_env_cls):
    kwargs = {"start_method": "fork"} if vec_env_cls is SubprocVecEnv else None
    env = VecNormalize(make_vec_env(Counter, 2, vec_env_cls=vec_env_cls, vec_env_kwargs=kwargs), clip_obs=0.5)
    _, visits = walk(env, 60, UniqueStateVisitCallback(key=lambda x: float(x[0])))
    env.close()
    assert visits.counts == {0.0: 22, 1.0: 20, 2.0: 20, 3.0: 20}


def test_works_beside_an_eval_callback_and_leaves_the_env_as_it_was():
    env, eval_env = VecNormalize(make_vec_env(Counter)), VecNormalize(make_vec_env(Counter))
    visits = UniqueStateVisitCallback()
    A2C("MlpPolicy", env).learn(10, callback=[visits, EvalCallback(eval_env, eval_freq=5, verbose=0)])
    assert visits.unique_states == 4
    assert "raw_terminal_observation" not in [env.step(np.array([0]))[3][0] for _ in range(2)][-1]


def test_continuous_states_give_a_warning_and_bounded_memory():
    visits = UniqueStateVisitCallback(max_states=2_050)
    with pytest.warns(UserWarning) as caught:
        SAC("MlpPolicy", "Pendulum-v1", learning_starts=10**6, buffer_size=10).learn(2_100, callback=visits)
    messages = [str(warning.message) for warning in caught]
    assert sum("nearly every state is new" in message for message in messages) == 1
    assert sum("max_states=2,050" in message for message in messages) == 1
    assert (visits.unique_states, len(visits.first_seen), visits.saturated) == (2_050, 2_050, True)


def test_a_second_learn_does_not_count_a_reset_that_never_happened():
    model, visits = walk(Counter(ids=True), 1)
    model.learn(1, callback=visits, reset_num_timesteps=False)
    assert visits.counts == {0: 1, 1: 1, 2: 1}


def test_counts_carry_on_after_saving_and_loading(tmp_path):
    model, visits = walk(Counter(), 2)
    model.save(tmp_path / "model.zip")
    restored = UniqueStateVisitCallback()
    restored.load_state_dict(pickle.loads(pickle.dumps(visits.state_dict())))
    DQN.load(tmp_path / "model.zip", Counter()).learn(3, callback=restored, reset_num_timesteps=False)
    assert list(restored.counts.values()) == [3, 2, 2, 1]
    assert restored.first_seen == [0, 1, 2, 5]


@pytest.mark.parametrize("arguments", [{"key": "state_id"}, {"max_states": 0}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        UniqueStateVisitCallback(**arguments)


def test_a_state_id_may_be_any_hashable():
    class Named(Counter):
        def _observe(self):
            return super()._observe()[0], {"state_id": ("room", self.state % 2)}

    assert set(walk(Named(), 6)[1].counts) == {("room", 0), ("room", 1)}


def test_an_algorithm_that_hides_its_steps_is_refused():
    """sb3-contrib's ARS gives callbacks the variables of evaluate_policy."""
    _, callback = A2C("MlpPolicy", "CartPole-v1")._setup_learn(1, UniqueStateVisitCallback())
    callback.on_training_start({"new_observations": None}, {})
    with pytest.raises(ValueError, match="cannot count for A2C"):
        callback.on_step()
