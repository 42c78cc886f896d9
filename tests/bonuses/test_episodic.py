"""NovelD, E3B and ICM by hand, and what a stored bonus is told under each of its owners."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.vec_env import DummyVecEnv
from torch import nn

from sb3_ext import E3B, ICM, ApproxRND, Bonus, BonusDQN, BonusPPO, CountBonus, IntrinsicRewardWrapper, NovelD
from sb3_ext.bonuses import noveld
from sb3_ext.bonuses.e3b import add_to_ellipse

WALK = (1, 2, 1, 3, 4, 2)
LENGTHS = (2, 3, 4, 5)


class Walk(gym.Env):
    """Shows the numbers of WALK, whatever is done. An even length is a real ending, and an odd one a cut."""

    observation_space = gym.spaces.Box(0, 9, (1,))

    def __init__(self, length, action_space=None):
        self.length, self.action_space = length, action_space or gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([WALK[0]]), {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return (
            np.float32([WALK[self.time]]),
            0.0,
            over and self.time % 2 == 0,
            over and self.time % 2 == 1,
            {},
        )


def walks(**arguments):
    return DummyVecEnv([lambda n=n: Walk(n, **arguments) for n in LENGTHS])


def under_wrapper(bonus, arguments, steps):
    env = IntrinsicRewardWrapper(
        walks(), bonus, 1.0, arguments, learning_starts=0, max_bonus=1e9, centre_bonus=False
    )
    env.reset()
    return np.array([env.step(np.ones(4, int))[1] for _ in range(steps)])


def under_dqn(bonus, arguments, steps):
    """Its warm-up ends within the first episodes of two envs, and the second of another."""
    model = BonusDQN("MlpPolicy", walks(), bonus, arguments, learning_starts=12, batch_size=8, seed=0)
    return model.learn(4 * steps).replay_buffer.earned[:steps]


class SquareNovelD(NovelD):
    def novelty(self, observations):
        return observations[:, 0] ** 2


class PlainE3B(E3B):
    def features(self, observations):
        return observations.expand(-1, 64) * th.eye(64)[0]

    def update(self, *step):
        pass


class PlainICM(ICM):
    """phi(s) is s in each of two entries, and the forward model guesses that nothing changes."""

    def __init__(self, *spaces, **arguments):
        super().__init__(*spaces, embedding_size=2, **arguments)
        self.forward_model = nn.Linear(4, 2, bias=False).requires_grad_(False)
        self.forward_model.weight.copy_(th.eye(2, 4))

    def features(self, observations):
        return observations.expand(-1, 2)


BY_HAND = {
    # max(s'^2 - s^2 / 2, 0), but for the returns to 1 and 2.
    SquareNovelD: [4 - 0.5, 0, 9 - 0.5, 16 - 4.5, 0],
    # s'^2 / (0.1 + the sum of s^2 so far)
    PlainE3B: [4 / 1.1, 1 / 5.1, 9 / 6.1, 16 / 15.1, 4 / 31.1],
    # Half of twice (s' - s)^2.
    PlainICM: [1, 1, 4, 1, 4],
}


@pytest.mark.parametrize("owner", [under_wrapper, under_dqn])
@pytest.mark.parametrize("bonus", BY_HAND)
def test_four_envs_whose_episodes_end_at_different_times(bonus, owner):
    rewards = owner(bonus, {"normalise": False, "update_every": 999}, 12)
    expected = [[BY_HAND[bonus][step % length] for length in LENGTHS] for step in range(12)]
    np.testing.assert_allclose(rewards, expected, rtol=1e-5)


@pytest.mark.parametrize("buffer_size", [8, 1000])
@pytest.mark.parametrize("bonus", BY_HAND)
def test_steps_that_are_gathered_earn_the_same_and_are_never_replayed_unpaid(bonus, buffer_size):
    def trained(steps_at_once):
        own = type("Own", (bonus,), {"steps_at_once": steps_at_once})
        env = DummyVecEnv([lambda: Walk(4), lambda: Walk(5)])
        settings = {"learning_starts": 12, "batch_size": 2, "n_steps": 2, "buffer_size": buffer_size}
        arguments = {"normalise": False, "update_every": 999}
        model = BonusDQN("MlpPolicy", env, own, arguments, seed=0, **settings)
        sizes, step_reward = [], model.bonus.step_reward
        model.bonus.step_reward = lambda steps: sizes.append(len(steps.envs)) or step_reward(steps)
        return model.learn(120), max(sizes)

    (single, one), (gathered, most) = trained(1), trained(32)
    assert one == 2 < most
    assert single.replay_buffer.earned == pytest.approx(gathered.replay_buffer.earned)
    assert single.policy.parameters_to_vector() == pytest.approx(gathered.policy.parameters_to_vector())


def test_normalising_divides_by_the_deviation_of_all_rewards_so_far():
    plain, scaled = (
        under_wrapper(PlainICM, {"normalise": on, "update_every": 999}, 6) for on in (False, True)
    )
    np.testing.assert_allclose(scaled[-1], plain[-1] / plain.std(), rtol=1e-4)


def test_noveld_pays_nothing_for_going_back_to_the_known():
    rewards = noveld.novelty_difference(th.tensor([4.0, 4.0]), th.tensor([1.0, 3.0]), th.ones(2), 0.5)
    assert rewards.tolist() == [0, 1]


def test_novelds_novelty_is_the_length_of_rnds_error():
    bonus = NovelD(Walk.observation_space, net_arch=(), embedding_size=2)
    with th.no_grad():
        bonus.predictor.load_state_dict(bonus.target.state_dict())
        bonus.predictor[0].bias += th.tensor([3.0, -4.0])
    assert bonus.novelty(th.ones(1, 1)).item() == pytest.approx(5)


def test_novelds_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(noveld, "MAX_OBSERVATIONS", 1)
    assert under_wrapper(SquareNovelD, {"normalise": False, "alpha": 0}, 5)[:, 3].tolist() == [4, 1, 9, 16, 4]


def test_the_ellipse_agrees_with_solving_afresh():
    features, inverse = np.random.default_rng(0).normal(size=(300, 5)), np.eye(5) / 0.1
    for count, row in enumerate(features):
        matrix = 0.1 * np.eye(5) + features[:count].T @ features[:count]
        assert add_to_ellipse(inverse, row) == pytest.approx(row @ np.linalg.solve(matrix, row))


def test_e3bs_features_keep_one_length():
    lengths = (
        E3B(Walk.observation_space, gym.spaces.Discrete(2)).features(th.tensor([[0.0], [4.0]])).norm(dim=1)
    )
    assert lengths.tolist() == pytest.approx([128**0.5] * 2, rel=0.01)


def test_icms_loss_mixes_its_two_models():
    bonus = PlainICM(Walk.observation_space, gym.spaces.Discrete(2))
    for parameter in bonus.inverse_model.parameters():
        nn.init.zeros_(parameter)
    loss = bonus.loss(th.ones(1, 2), th.tensor([1]), th.full((1, 2), 4.0))
    assert loss.item() == pytest.approx(0.8 * math.log(2) + 0.2 * 9)


@pytest.mark.parametrize("kind", [E3B, ICM])
def test_the_features_learn_what_actions_change_and_drop_the_rest(kind):
    th.manual_seed(0)
    bonus = kind(gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(2), learning_rate=3e-3)
    for _ in range(200):
        before, actions = th.randn(32, 2), th.randint(2, (32,))
        bonus.update(before, actions, th.stack([before[:, 0] + actions - 0.5, th.randn(32)], 1))
    moved, flickered = ((bonus.features(before + step) - bonus.features(before)).norm() for step in th.eye(2))
    assert moved > 2 * flickered


class Diary(Bonus):
    def __init__(self, observation_space, action_space, size=2.0):
        super().__init__(observation_space, action_space)
        self.size, self.rows = size, []

    def step_reward(self, steps):
        self.rows.append([steps.observations[:, 0], steps.next_observations[:, 0], steps.ended, steps.envs])
        return self.size * th.ones(len(steps.actions))


@pytest.mark.parametrize("agent", [BonusDQN, BonusPPO])
def test_a_step_names_its_env_its_end_and_its_true_last_observation(agent):
    settings = (
        {"learning_starts": 12, "train_freq": 99} if agent is BonusDQN else {"n_steps": 80, "n_epochs": 1}
    )
    rows = agent("MlpPolicy", walks(), Diary, **settings).learn(320).bonus.rows
    assert len(rows) >= 80
    for step, row in enumerate(rows):
        times = [step % length for length in LENGTHS]
        ended = [time + 1 == length for time, length in zip(times, LENGTHS, strict=True)]
        expected = [[WALK[t] for t in times], [WALK[t + 1] for t in times], ended, [0, 1, 2, 3]]
        assert [column.tolist() for column in row] == expected


@pytest.mark.parametrize("two_values", [True, False])
def test_a_reward_is_replayed_as_it_was_earned_and_saved_with_the_buffer(two_values, tmp_path):
    def trained(size):
        settings = {"reward_coef": 0.5, "learning_starts": 12, "two_values": two_values, "seed": 0}
        return BonusDQN("MlpPolicy", Walk(3), Diary, {"size": size}, **settings).learn(30)

    model, other = trained(2.0), trained(0.0)
    assert (model.policy.parameters_to_vector() != other.policy.parameters_to_vector()).any()
    model.save_replay_buffer(tmp_path / "buffer")
    other.load_replay_buffer(tmp_path / "buffer")
    assert other.learn(2).replay_buffer.earned[28:32, 0].tolist() == [2, 2, 0, 0]


@pytest.mark.parametrize("name", ["noveld", "e3b", "icm"])
def test_continuous_actions(name):
    space = gym.spaces.Box(-1, 1, (2,))
    env = IntrinsicRewardWrapper(
        walks(action_space=space), name, bonus_kwargs={"update_every": 4}, learning_starts=4
    )
    env.reset()
    assert np.max([env.step(np.full((4, 2), step / 9))[1] for step in range(9)]) > 0


@pytest.mark.parametrize("parent", [CountBonus, ApproxRND])
def test_a_subclasss_own_forward_and_update_are_called(parent):
    class Mixin:
        updates = 0

        def forward(self, observations):
            return th.full((len(observations), 2), 7.0)

        def update(self, *step):
            self.updates += 1

    own = type("Own", (Mixin, parent), {})
    model = BonusDQN("MlpPolicy", Walk(3), own, learning_starts=8).learn(20)
    model.logger.dump = lambda step: None
    model.dump_logs()
    assert model.logger.name_to_value["exploration/bonus"] == 7 and model.bonus.updates == 13
    assert under_wrapper(own, {}, 2).tolist() == [[7] * 4] * 2


def test_approximate_rnd_in_the_wrapper_fades_and_is_saved(tmp_path):
    env = IntrinsicRewardWrapper(walks(), "approx_rnd", learning_starts=8, centre_bonus=False)
    env.seed(0)
    env.reset()
    for _ in range(30):
        env.step(np.zeros(4, int))
    tried, untried = env.bonus_values(np.float32([[1]]))[0]
    assert tried < 0.1 * untried
    env.save(tmp_path / "bonus")
    loaded = IntrinsicRewardWrapper.load(tmp_path / "bonus", walks())
    assert loaded.bonus_values(np.float32([[1]]))[0] == pytest.approx([tried, untried], abs=1e-5)


def test_the_settings_say_what_is_added_and_one_switch_takes_it_away():
    added = ("loop_penalty", "first_visits_only", "focus", "denoise", "forced_tries")
    usual, alone = (BonusDQN("MlpPolicy", Walk(3), Diary, bonus_alone=on).settings() for on in (False, True))
    assert [usual[name] for name in added] == [0.2, True, True, True, 3]
    assert {name for name in usual if usual[name] != alone[name]} == {*added, "bonus_alone"}
    assert not any(alone[name] for name in added)
    assert (usual["reward_coef"], usual["bonus_kwargs"]) == (0.1, {"size": 2.0})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bonus": "e3b", "action_coef": 1}, "E3B has no forward"),
        ({"bonus": "icm", "bonus_kwargs": {"bta": 1}}, "did you mean 'beta'"),
        ({"bonus": "rnd", "bonus_alone": True, "loop_penalty": 1}, "switches loop_penalty off"),
        ({"bonus_alone": True}, "bonus is None"),
        ({"bonus": Diary, "bonus_kwargs": {"size": th.ones(1, 1)}}, r"Diary must return shape \(1,\)"),
        ({"bonus": Diary, "bonus_kwargs": {"size": math.nan}}, "Diary returned NaN"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        BonusDQN("MlpPolicy", Walk(3), learning_starts=4, **settings).learn(8)


def test_a_wrappers_bonus_and_warm_up_can_be_assigned():
    env = IntrinsicRewardWrapper(walks(), "count", coef=1.0, centre_bonus=False)
    env.bonus, env.warmed_up = Diary(env.observation_space, env.action_space), True
    env.reset()
    assert env.step(np.zeros(4, int))[1].tolist() == [2] * 4
