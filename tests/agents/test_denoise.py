"""Finding white noise in the warm-up, and judging novelty without it."""

import gymnasium as gym
import numpy as np
import pytest

from gym_hardexplore import make
from sb3_ext import make_agent
from sb3_ext.replay.denoise import cell_widths, snapped


def widths_of(series):
    return cell_widths(series[:-2], series[1:-1], series[2:])


def test_values_snap_to_the_middles_of_their_cells():
    values = np.float32([[0.14, 0.16, -0.2, 0.123]])
    snap = snapped(values, np.zeros(4), np.array([0.3, 0.3, 0.3, 0]))
    np.testing.assert_allclose(snap, [[0, 0.3, -0.3, 0.123]])
    assert snapped(np.uint8([250, 3]), np.array([200.0, 30.0]), np.array([80.0, 40.0])).tolist() == [255, 0]


@pytest.mark.parametrize("seed", range(20))
def test_noise_is_told_from_walks_waves_and_switches(seed):
    rng = np.random.default_rng(seed)
    walks = [rng.normal(size=200).cumsum(), rng.choice([-1.0, 1.0], 200).cumsum()]
    smooth = [np.sin(np.arange(200) / 5), np.arange(200) % 2.0, np.zeros(200)]
    assert not widths_of(np.transpose(walks + smooth)).any()
    noise = [*rng.normal(0, 0.5, (4, 200)), *rng.random((4, 200))]
    widths = widths_of(np.transpose(smooth + noise))
    assert not widths[:3].any() and (widths[3:] > np.ptp(noise, axis=1)).all()


@pytest.mark.parametrize("noise", [{"noise": 0.02}, {"television": 4}, {"noise": 0.02, "obs_dtype": "uint8"}])
@pytest.mark.parametrize("agent", ["approx-rnd", "bsp"])
def test_a_noisy_mazes_cells_are_seen_to_repeat(agent, noise, tmp_path):
    cells = []
    model = make_agent(agent, make("RandomMaze-v0", **noise), policy="MlpPolicy", seed=0, train_freq=100)
    model.learn(400, lambda step, _: cells.append(step["infos"][0]["state_id"]) or True)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    loaded = type(model).load(tmp_path / "model", model.get_env())
    loaded.load_replay_buffer(tmp_path / "buffer")
    ring = loaded.learn(100).replay_buffer.ring
    states = ring.next_states[:400].tolist()
    assert len(set(ring.next_observations[:400])) == 400
    assert len(set(zip(states, cells, strict=True))) == len(set(states)) < 2.5 * len(set(cells))
    assert states == model.replay_buffer.ring.next_states[:400].tolist()


@pytest.mark.parametrize(
    "task", ["RandomMaze-v0", "CartPole-v1", "MountainCar-v0", "Acrobot-v1", "CartPoleSwingUp-v0"]
)
def test_a_clean_task_is_left_alone(task):
    for seed in range(3):
        assert make_agent("dqn", gym.make(task), seed=seed, batch_size=8).learn(201).noise.grids == {}


def test_the_bonus_of_a_cell_is_the_same_under_any_noise_unless_that_is_switched_off():
    env = make("RandomMaze-v0", television=4)
    views = np.array([env.reset(seed=seed)[0] for seed in range(2)])
    for denoise in (True, False):
        bonuses = make_agent("approx-rnd", env, seed=0, denoise=denoise).learn(202).bonus_values(views)
        assert np.allclose(*bonuses, atol=1e-5) == denoise


@pytest.mark.parametrize("source", ["file", "dictionary"])
def test_the_noise_that_was_found_goes_with_the_parameters(source, tmp_path):
    env = make("RandomMaze-v0", television=4)
    model, other = (make_agent("approx-rnd", env, seed=seed) for seed in range(2))
    model.learn(202).save(tmp_path / "model")
    other.set_parameters(tmp_path / "model" if source == "file" else model.get_parameters())
    view = env.reset(seed=5)[0]
    assert other.noise.grids and other.bonus_values(view) == pytest.approx(model.bonus_values(view))
