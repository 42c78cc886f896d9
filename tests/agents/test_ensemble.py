"""What makes an ensemble's members separate samples."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import BootstrappedDQN
from sb3_ext.agents.bootstrapped_dqn import FIRST_OUTPUTS
from sb3_ext.values.averaging import MAX_UPDATES
from sb3_ext.values.learners.autograd import members_first
from sb3_ext.values.reward_scale import PriorScale


@pytest.fixture(params=["sparse", "dense", "autograd", "cnn"])
def build(request, small):
    """A three-member ensemble on each path of the learner, with data and no update yet."""

    def make(**settings):
        env = gym.make("CartPole-v1") if request.param == "dense" else gym.make("DeepSea-v0", size=9)
        if request.param == "autograd":
            settings["policy_kwargs"] = {"activation_fn": th.nn.Tanh}
        if request.param == "cnn":
            settings["policy"] = "CnnPolicy"
        return small("bsp", env, learning_starts=999, **settings).learn(60)

    return make


def members_of(model):
    return model.policy.ensemble_networks().online


def by_member(network):
    """Views of each trained weight, with the members on the first axis."""
    return [members_first(network, p, p.data) for p in network.trained_parameters()]


def weights(model):
    return th.cat([part.flatten(1) for part in by_member(members_of(model))], dim=1)


def test_priors_differ_and_never_change(build):
    model = build(tau=0.5)
    priors = {key: value.clone() for key, value in members_of(model).prior.q_net.state_dict().items()}
    before = weights(model)
    model.learning_starts = 0
    model.learn(30)
    assert (weights(model) != before).any(dim=1).all()
    for network in (members_of(model), model.policy.ensemble_target):
        th.testing.assert_close(network.prior.q_net.state_dict(), priors, rtol=0, atol=0)
    values = members_of(model).prior.member_values(model.loop.experience.recent_observations().inputs)
    assert values.std(dim=1).min() > 0


@pytest.mark.parametrize(
    ("bounded", "own"),
    [(False, {}), (True, {"best_fraction": 0, "clip_values": False, "compress_outliers": False})],
)
def test_a_masked_transition_gives_its_member_no_gradient(build, bounded, own):
    first, second = (build(mask_prob=0.5, bounded=bounded, **own) for _ in range(2))
    hidden = ~first.replay_buffer.masks[:, 0, 1] & (first.replay_buffer.dones[:, 0] == 0)
    hidden[:2] = False
    assert 15 < hidden[:60].sum() < 45
    for model in (first, second):
        model.replay_buffer.rewards[:2, 0] = -3, 3  # so that the unit stays the same
    paid = second.replay_buffer.rewards[hidden]
    second.replay_buffer.rewards[hidden] = np.where(paid == 1, -1, paid - 0.5)
    for model in (first, second):
        model.train(3, 32)
    assert (weights(first) == weights(second)).all(dim=1).tolist() == [False, True, False]


@pytest.mark.parametrize("network", ["ensemble_net", "ensemble_target"])
@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 0.05, "double_q": True, "advantage_coef": 0.5}])
def test_a_member_depends_on_its_own_weights_and_target_alone(build, network, settings):
    first, second = (build(loss="mse", **settings) for _ in range(2))
    for part in by_member(getattr(second.policy, network)):
        part[1] *= 20
    for model in (first, second):
        model.train(4, 32)
    assert (weights(first) == weights(second)).all(dim=1).tolist() == [True, False, True]


def test_clipping_bounds_each_members_own_gradient(small):
    sgd = {"optimizer_class": th.optim.SGD}
    model = small("bsp", learning_rate=1.0, max_grad_norm=0.01, policy_kwargs=sgd, learning_starts=99)
    before = weights(model.learn(40))
    model.train(1, 32)
    assert (weights(model) - before).norm(dim=1).tolist() == pytest.approx([0.01] * 3, rel=1e-3)


@pytest.mark.parametrize("activation", [th.nn.ReLU, th.nn.Tanh], ids=["compiled", "autograd"])
def test_prior_l2_pulls_each_member_to_its_own_start(small, activation):
    sgd = {"optimizer_class": th.optim.SGD, "activation_fn": activation}
    model = small("bsr", learning_rate=0.1, prior_l2=0.5, max_grad_norm=1e9, policy_kwargs=sgd, mask_prob=0.5)
    model.learning_starts = 99
    start = weights(model.learn(20))
    model.replay_buffer.masks[:] = False
    for part in by_member(members_of(model)):
        part += 1
    model.train(1, 8)
    th.testing.assert_close(weights(model), start + 1 - 0.1 * 2 * 0.5)


def test_prior_scale_weighs_the_prior(small):
    state = np.ones(10, np.float32)
    one, two, five = (small("bsp", prior_scale=scale).member_q_values(state) for scale in (1.0, 2.0, 5.0))
    assert np.abs(two - one).min() > 0
    np.testing.assert_allclose(five - one, 4 * (two - one), atol=1e-5)


def test_masks_and_noise_are_drawn_once_and_saved(small, tmp_path):
    settings = {"mask_prob": 0.25, "reward_noise": 2.0, "n_members": 20}
    model = small("bsp", **settings).learn(50)
    masks, noise = (array[:50].copy() for array in (model.replay_buffer.masks, model.replay_buffer.noise))
    assert masks.mean() == pytest.approx(0.25, abs=0.05)
    assert noise.std() == pytest.approx(2, abs=0.15)
    model.learn(20).save_replay_buffer(tmp_path / "buffer")
    other = small("bsp", seed=1, **settings)
    other.load_replay_buffer(tmp_path / "buffer")
    np.testing.assert_array_equal(other.replay_buffer.masks[:50], masks)
    np.testing.assert_array_equal(other.replay_buffer.noise[:50], noise)


class Members(BaseCallback):
    def __init__(self):
        super().__init__()
        self.rows = []

    def _on_step(self):
        model = self.model
        values = members_of(model).member_values(th.tensor(model._last_obs))
        greedy = values[range(2), model.loop.actor.members].argmax(1)
        explores = model.loop.actor.exploring.explores & ~model.loop.actor.playing.is_greedy
        if model.warmed_up:
            np.testing.assert_array_equal(self.locals["actions"][explores], greedy[explores])
        self.rows.append((model.loop.actor.members.copy(), self.locals["dones"], explores))
        return True


def test_each_env_follows_its_own_member_for_a_whole_episode(small):
    limits = [lambda n=n: gym.make("CartPole-v1", max_episode_steps=n) for n in (3, 5)]
    record = Members()
    only_exploring = {"betas": (1e9, 0), "exploration_final_eps": 0.0, "loop_penalty": 0.0}
    small("bsp", DummyVecEnv(limits), n_members=20, learning_starts=1, **only_exploring).learn(120, record)
    members, dones, explores = (np.array(column) for column in zip(*record.rows[1:], strict=True))
    changed = members[1:] != members[:-1]
    assert explores.mean() > 0.3 and not changed[~dones[:-1]].any()
    assert changed[dones[:-1] & explores[:-1]].mean() > 0.8
    assert (members[:, 0] != members[:, 1])[explores.all(1)].mean() > 0.8


def test_members_take_turns_and_carry_on_after_loading(small, tmp_path):
    model = small("bsp", gym.make("DeepSea-v0", size=4), learning_starts=4)
    acting = []
    actor = model.loop.actor
    model.learn(
        60, callback=lambda *_: acting.append((actor.members.item(), actor.exploring.explores.item())) or True
    )
    assert [member for member, explores in acting[4::4] if explores][:5] == [0, 1, 2, 0, 1]
    model.save(tmp_path / "model")
    assert type(model).load(tmp_path / "model").turns.taken == model.turns.taken


def test_a_state_that_switches_off_every_unit_still_learns(small):
    model = small("bsp", gym.make("DeepSea-v0", size=9)).learn(30)
    first = members_of(model).q_net[0]
    with th.no_grad():
        first.bias.fill_(-100)
    before = first.weight.clone()
    model.train(1, 32)
    assert (first.weight != before).any(dim=2).any(dim=0).all()


def test_values_and_spread_are_public_and_logged(small):
    model = small("bsp", policy_kwargs={"smoothed": False}).learn(40)
    states = model.replay_buffer.observations[:, 0]
    values = model.member_q_values(states)
    assert values.shape == (40, 3, 2)
    np.testing.assert_allclose(model.q_spread(states[0]), values[0].std(axis=0), rtol=1e-4)
    model.logger.dump = lambda step: None
    model.dump_logs()
    assert model.logger.name_to_value["exploration/q_spread"] == pytest.approx(values.std(1).mean(), rel=1e-4)


@pytest.mark.parametrize("bounded", [True, False])
def test_the_priors_reach_predict_only_in_the_published_agent(small, bounded):
    model = small("bsp", bounded=bounded).learn(40)
    states = model.replay_buffer.observations[:, 0]
    members_of(model).prior.q_net[-1].bias.data[..., 1] += 1000
    assert (model.member_q_values(states).argmax(2) == 1).all()
    assert (model.q_values(states)[:, 1] > 100).any() != bounded
    assert (model.predict(states, deterministic=True)[0] == model.q_values(states).argmax(1)).all()


def test_the_defaults_learn_deep_sea_and_no_prior_or_ensemble_does_not():
    env = gym.make("DeepSea-v0", size=10, mapping_seed=1)

    def successes(**settings):
        model = BootstrappedDQN("MlpPolicy", env, seed=1, **settings).learn(1500)
        return sum(episode["r"] > 0.9 for episode in model.ep_info_buffer)

    assert successes() > 30
    assert successes(n_members=1, prior_scale=0.0, forced_tries=0.0) < 3


def test_the_unit_allows_for_rewards_not_yet_seen():
    def unit(warm_up, *later):
        scale = PriorScale()
        scale.start(np.array(warm_up), np.zeros(len(warm_up), bool), 0.99, centre=True)
        for reward, ended in [*((reward, False) for reward in warm_up), *later]:
            extremes = [[np.inf, -np.inf], [np.inf, -np.inf]]
            extremes[ended] = [reward, reward]
            scale.note(extremes, abs(reward) or np.inf, (abs(reward), 0.0))
        scale.settle(0.99)
        copy = PriorScale()
        copy.load_state_dict(scale.state_dict())
        assert copy.unit == scale.unit
        return scale.unit

    assert unit([0, 0, 0]) == unit([0, 0, 0.01]) == 1
    assert unit([0, 0, -1e-6]) == pytest.approx(150e-6)
    assert unit([0, -0.1, -0.1]) == 15
    assert unit([-2, -2, -2]) == 50
    assert unit([0, 0, 0], (1e-6, True)) == 1e-6
    assert unit([0, -0.1, -0.1], (1, False), (1, True)) == 15  # paid on the last step, but not for ending
    assert unit([0, -0.1, -0.1], (1, False), (3, True)) == 3
    assert unit([0, 0, 0], (300, False)) == 300


def test_values_stay_bounded_where_the_plain_update_diverges(noise_env):
    """A target copied at every step, on a few endless steps with many actions that are never tried."""

    def largest(bounded):
        env = noise_env(gym.spaces.Box(-1, 1, (20,)))
        env.action_space = gym.spaces.Discrete(30)
        settings = {
            "gamma": 1 - 1e-3,
            "target_update_interval": 1,
            "learning_rate": 0.01,
            "learning_starts": 20,
        }
        model = BootstrappedDQN("MlpPolicy", env, 3, bounded=bounded, seed=0, batch_size=16, **settings)
        model.learn(20).replay_buffer.rewards[:] = 0
        for _ in range(600):
            model.train(1, 16)
            model.loop.update_targets(1.0)
        return abs(model.member_q_values(model.replay_buffer.observations[:, 0])).max()

    assert largest(True) < 20 < 200 < largest(False)


def test_the_published_learner_has_plain_returns_and_refuses_what_it_lacks():
    settings = BootstrappedDQN("MlpPolicy", "CartPole-v1", bounded=False).settings()
    assert (settings["n_steps"], settings["advantage_coef"]) == (1, 0)
    assert "layer_norm" not in settings["policy_kwargs"] and "cut_trace" not in settings
    with pytest.raises(ValueError, match="cut_trace has no effect with bounded=False"):
        BootstrappedDQN("MlpPolicy", "CartPole-v1", bounded=False, cut_trace=0.5)


def test_predict_follows_the_weights_slowly(small):
    model = small("bsp", learning_rate=0.0).learn(32)
    model.averaging.n_updates, before = 10**6, model.q_values(np.ones(10, np.float32))

    def raise_the_latest_weights(step, _):
        model.q_net.q_net[-1].bias.data += model.num_timesteps == 33
        return True

    model.learn(32, raise_the_latest_weights, reset_num_timesteps=False)
    moved = model.q_values(np.ones(10, np.float32)) - before
    assert moved == pytest.approx([model.reward_scale.unit * 32 / MAX_UPDATES] * 2, rel=1e-2)


def test_members_without_priors_keep_their_own_random_start():
    env = gym.make("DeepSea-v0")
    own, beside_prior = (
        BootstrappedDQN("MlpPolicy", env, prior_scale=scale, seed=0).policy.ensemble_net.q_net[-1].weight
        for scale in (0, 2)
    )
    th.testing.assert_close(own * FIRST_OUTPUTS, beside_prior)
    assert beside_prior.norm() < own.norm() / 2
