import json
import shutil
from pathlib import Path

import numpy as np
import pygame
import pytest
from PIL import Image, ImageSequence

from gym_hardexplore.envs.bandits import GaussianBandit
from gym_hardexplore.rendering import Window, draw, frame, style
from gym_hardexplore.rendering.overlay import COLOURS
from sb3_ext.experiments.reports import heatmaps
from sb3_ext.experiments.runs.evaluation import load_run
from sb3_ext.experiments.runs.spec import Budget, RunSpec
from sb3_ext.experiments.runs.training import Options, train_run
from sb3_ext.experiments.watch import gifs, replay, windows

CORRIDOR = "#######\n#S   G#\n#######\n"
QUICK = {"learning_starts": 20}
RUNS = {
    "corridor": ("rlsvi", "RandomMaze-v0", {"layout": CORRIDOR}, {}, 300),
    "chain": ("approx-rnd", "RandomisedChain-v0", {"length": 12}, QUICK, 30),
    "swing": ("bsp", "CartPoleSwingUp-v0", {}, {"n_members": 3, **QUICK}, 30),
    "lake": ("dqn", "FrozenLake-v1", {"max_episode_steps": 3}, QUICK, 5),
    "bandit": ("ucb", "GaussianBandit-v0", {}, {}, 5),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, (agent, env_id, env_args, agent_args, steps) in RUNS.items():
        spec = RunSpec(agent, env_id, 0, env_args, agent_args, Budget(steps), eval_episodes=1)
        train_run(root / name, spec, Options(on_finished=heatmaps.draw_run))
    return root


def tile(picture, env, state, offset=0.0):
    """The colour at a state's centre, or ``offset`` pixels above it, in the last size drawn."""
    x, y = frame._pages[env.unwrapped].view.tiles.centre(state)
    return np.asarray(picture)[int(y - offset), int(x)].astype(int)


def test_a_policy_with_continuous_actions_can_be_watched(tmp_path):
    spec = RunSpec("stable_baselines3:A2C", "Pendulum-v1", budget=Budget(5), eval_episodes=1)
    train_run(tmp_path, spec)
    film = replay.PolicyFilm(tmp_path)
    film.advance()
    film.close()
    assert film.player.episode_return < 0


def press(*keys):
    for key in keys:
        pygame.event.post(pygame.event.Event(pygame.KEYDOWN, key=pygame.key.key_code(key)))


@pytest.mark.parametrize(
    ("name", "overlay", "method"),
    [
        ("chain", "novelty", "novelty_values"),
        ("chain", "bonus", "bonus_values"),
        ("swing", "value", "q_values"),
        ("swing", "spread", "q_spread"),
    ],
)
def test_an_overlay_puts_each_states_own_number_on_it(runs, monkeypatch, name, overlay, method):
    monkeypatch.setattr(replay, "_BATCH_NUMBERS", 60)  # several batches, the last of them short
    film, model = replay.PolicyFilm(runs / name, overlay), load_run(runs / name)[1]
    core = film.env.unwrapped
    grid = core.cells
    values = getattr(model, method)(np.array([grid.observation_of(s) for s in range(grid.n_states)])).max(1)
    shades = COLOURS[np.rint(255 * (values - values.min()) / np.ptp(values)).astype(int)]
    picture = film.frame()
    for state in range(3, 11):
        assert np.abs(tile(picture, core, state) - shades[state]).max() <= 4


def test_the_gif_walks_a_classic_agent_to_the_goal_up_its_values(runs, hardexplore):
    assert hardexplore(f"watch {runs}/corridor --gif new/walk.gif --overlay value").status == 0
    pictures = [picture.convert("RGB") for picture in ImageSequence.Iterator(Image.open("new/walk.gif"))]
    film = replay.PolicyFilm(runs / "corridor")
    film.frame(pictures[0].size)
    assert len(pictures) == 5
    for step, picture in enumerate(pictures):
        assert np.abs(tile(picture, film.env, step) - style.AGENT).max() < 16
    for state, colour in ((0, COLOURS[0]), (3, COLOURS[-1])):
        assert np.abs(tile(pictures[1], film.env, state, offset=32) - colour).max() < 16


def test_a_long_film_is_sped_up_and_keeps_its_ending(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(gifs, "MAX_FRAMES", 5)
    film = replay.PolicyFilm(runs / "chain")
    assert gifs.write_gif(film, tmp_path / "short.gif") == Image.open(tmp_path / "short.gif").n_frames == 5
    assert film.player.steps == 21


def test_the_replay_lights_each_state_at_the_step_that_found_it(runs):
    visits, film = heatmaps.read_visits(runs / "corridor"), replay.GrowthFilm(runs / "corridor")
    assert list(visits.visits) == [0, 1, 2, 3, 4]
    for step in range(visits.first_seen[-1] + 1):
        picture = film.frame()
        lit = [tuple(tile(picture, film._visits.env, state, offset=36)) != style.FLOOR for state in range(4)]
        assert lit == [first <= step for first in visits.first_seen[:4]]  # the goal glows anyway
        film.advance()
    assert film.ended


def test_keys_pause_step_and_switch_the_overlay(runs, hardexplore, monkeypatch):
    script = iter([["space", "r"], ["right", "right"], ["2"], ["4", "h"], ["q"]])
    shown = []

    def show(self, picture, fps=0):
        shown.append(picture)
        press(*next(script))

    monkeypatch.setattr(Window, "show", show)
    assert hardexplore(f"watch {runs}/corridor").status == 0
    film = replay.PolicyFilm(runs / "corridor")
    film.advance(), film.advance()
    np.testing.assert_array_equal(shown[2][:, :720], film.frame((720, 720)))
    film.overlay = "value"
    np.testing.assert_array_equal(shown[3][:, :720], film.frame((720, 720)))
    np.testing.assert_array_equal(shown[4], film.frame((1000, 720)))


def test_another_environment_draws_itself(runs, hardexplore):
    assert hardexplore(f"watch {runs}/lake --gif lake.gif").status == 0
    assert Image.open("lake.gif").size == (256, 256)
    assert not list((runs / "lake").glob("visits.*"))


def test_a_bandit_draws_itself_and_an_environment_that_cannot_is_named(runs, hardexplore, monkeypatch):
    assert hardexplore(f"watch {runs}/bandit --gif bandit.gif").status == 0
    monkeypatch.setattr(GaussianBandit, "metadata", {"render_modes": []})
    assert "GaussianBandit-v0 has no picture" in hardexplore(f"watch {runs}/bandit").err


def test_a_folder_without_visits_still_plays_and_plots(runs, hardexplore):
    shutil.copytree(runs / "corridor", "old", ignore=shutil.ignore_patterns("visits.*"))
    assert replay.PolicyFilm(Path("old")).overlays == ("none", "value")
    assert hardexplore("plot old").out.count("Wrote") == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("watch absent", "not a run folder"),
        ("watch {}/chain --overlay vlaue", "did you mean 'value'"),
        ("watch {}/chain --overlay spread", "choose from: none, visits, value, novelty, bonus"),
        ("watch {}/chain --overlay value --replay-training", "not allowed with"),
        ("watch {}/chain --gif model.zip", "ends in .gif"),
        ("watch {}/lake --replay-training", "no visits.json"),
        ("watch {}/chain", "--gif FILE"),
        ("train dqn CartPole-v1 --render", "cannot show CartPole-v1"),
        ("train dqn DeepSea-v0 --render", "no display"),
    ],
)
def test_a_mistake_gives_one_line_and_leaves_nothing(runs, hardexplore, monkeypatch, line, cause):
    for name in ("SDL_VIDEODRIVER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    result = hardexplore(line.format(runs))
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert cause in result.err
    assert not list(Path().iterdir())


def test_closing_the_training_window_leaves_the_run_as_it_would_have_been(runs, hardexplore, monkeypatch):
    shown = []

    def show(self, picture, fps=0):
        shown.append(picture)
        pygame.event.post(pygame.event.Event(pygame.QUIT))

    monkeypatch.setattr(Window, "show", show)
    monkeypatch.setattr(windows, "_DRAWING_SHARE", float("inf"))
    Path("maze.txt").write_text(CORRIDOR)
    line = "train rlsvi RandomMaze-v0 --layout maze.txt --steps 300 --eval-episodes 1 --out run --render"
    assert hardexplore(line).status == 0
    assert len(shown) == 1
    env = heatmaps.read_visits(Path("run")).env
    draw(env)
    assert tuple(tile(shown[0], env, 0, offset=36)) != tuple(tile(shown[0], env, 3, offset=36)) == style.FLOOR
    for name in ("visits.json", "visits.png"):
        assert Path("run", name).read_bytes() == (runs / "corridor" / name).read_bytes()


def test_a_sweep_shows_each_agents_median_seed_on_one_scale(runs, hardexplore):
    entries = []
    for agent, seed, cells, count in [("a", 0, 4, 9), ("a", 1, 2, 1), ("a", 2, 1, 9), ("b", 0, 3, 50)]:
        folder = shutil.copytree(runs / "corridor", Path("sweep", f"{agent}{seed}"))
        data = json.loads((folder / "visits.json").read_text())
        data.update(cells=list(range(cells)), visits=[count] * cells, first_seen=[0] * cells)
        (folder / "visits.json").write_text(json.dumps(data))
        entries.append({"environment": "My maze", "agent": agent, "seed": seed, "folder": folder.name})
    manifest = {"format": 1, "title": "", "metrics": ["steps"], "curves": [], "runs": entries}
    manifest |= {"band": "se", "scaling": None, "trials": []}
    Path("sweep/sweep.json").write_text(json.dumps(manifest))
    assert "visits-my-maze.png" in hardexplore("plot sweep").out
    assert "is a sweep" in hardexplore("watch sweep").err

    grid, width = np.asarray(Image.open("sweep/visits-my-maze.png")), heatmaps.PANEL_WIDTH
    visits = heatmaps.read_visits(runs / "corridor")
    visits.heatmap((width, width))
    for index, (cells, colour) in enumerate([(2, COLOURS[0]), (3, COLOURS[-1])]):
        panel = grid[heatmaps.LABEL_HEIGHT :, heatmaps.GAP + index * (width + heatmaps.GAP) :]
        tiles = [tuple(tile(panel, visits.env, state, offset=24)) for state in range(4)]
        assert tiles == [tuple(colour)] * cells + [style.FLOOR] * (4 - cells)
