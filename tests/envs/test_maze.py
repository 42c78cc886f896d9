import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

from gym_hardexplore.envs.maze import RandomMaze
from gym_hardexplore.envs.maze_layout import BENCHMARK, parse_layout, read_layout

SMALL = "#####\n#S  #\n## G#\n#####\n"
UP, RIGHT, DOWN, LEFT = range(4)


def distances_from_start(env):
    cells = np.argwhere(~env.walls)
    touching = np.abs(cells[:, None] - cells).sum(axis=2) == 1
    found = shortest_path(touching, indices=cells.tolist().index([1, 1]), unweighted=True)
    return dict(zip(map(tuple, cells.tolist()), found, strict=True))


def test_the_benchmark():
    env = RandomMaze()
    assert (env.n_states, env.shortest_path, env.horizon) == (340, 125, 250)
    assert env.observation_space.shape == (1, 24, 24)
    assert distances_from_start(env)[16, 5] == 125


@pytest.mark.parametrize(("dtype", "third"), [("float32", 1 / 3), ("uint8", 85)])
def test_the_observation(dtype, third):
    observation, _ = RandomMaze(layout=SMALL, obs_dtype=dtype).reset()
    thirds = np.array([[[1, 1, 1, 1, 1], [1, 3, 0, 0, 1], [1, 1, 0, 2, 1], [1, 1, 1, 1, 1]]])
    assert observation.dtype == dtype and np.array_equal(observation, (thirds * third).astype(dtype))


def test_walls_block_and_the_goal_terminates_even_on_the_last_step():
    env = RandomMaze(layout=SMALL, randomise_actions=False, horizon=6)
    env.reset()
    steps = [env.step(move) for move in (UP, LEFT, DOWN, RIGHT, DOWN, RIGHT)]
    assert [step[4]["state_id"] for step in steps] == [0, 0, 0, 1, 3, 4]
    assert [step[1:4] for step in steps] == [(0, False, False)] * 5 + [(10, True, False)]
    assert steps[-1][4]["is_success"] is True and "is_success" not in steps[0][4]


def test_the_edge_of_an_open_drawing_blocks_until_time_is_up():
    env = RandomMaze(layout="S G", horizon=2)
    env.reset()
    env.step(env.action_for(UP))
    assert env.step(env.action_for(LEFT))[1:] == (0, False, True, {"state_id": 0, "is_success": False})


def test_cells_behind_the_goal_or_walled_off_are_not_states():
    assert RandomMaze(layout="S G  # #").n_states == 3


@pytest.mark.parametrize(("cells", "seed"), [(2, 0), (5, 1), (8, 2), (11, 3)])
def test_a_generated_maze_is_a_tree_of_rooms_with_the_goal_farthest_away(cells, seed):
    env = RandomMaze(layout_seed=seed, cells=cells)
    assert env.walls.shape == (3 * cells, 3 * cells)
    assert env.walls[[0, -1]].all() and env.walls[:, [0, -1]].all()
    doors = (~env.walls[1::3, 3::3]).sum() + (~env.walls[3::3, 1::3]).sum()
    assert doors == cells**2 - 1
    assert env.shortest_path == max(distances_from_start(env).values())
    assert env.horizon == max(250, 2 * env.shortest_path)


def test_the_layout_seed_fixes_the_maze():
    first, again, other = (RandomMaze(layout_seed=seed) for seed in (1, 1, 2))
    assert first.layout == again.layout != other.layout
    assert (first.n_states, first.horizon) == (340, 254)


@pytest.mark.parametrize(
    "text",
    [
        BENCHMARK,
        BENCHMARK.rstrip(),
        BENCHMARK.replace("\n", "\r\n"),
        BENCHMARK.replace("\n", "\r"),
        "\ufeff" + BENCHMARK,
        "\n  \n" + BENCHMARK + "\t\n\n",
        BENCHMARK.lower(),
        BENCHMARK.replace("\n", "  \n", 5),
        "".join(f"    {line}\n" for line in BENCHMARK.splitlines()),
    ],
    ids=["plain", "no-last-newline", "crlf", "cr", "bom", "blank-lines", "lower", "trailing", "indented"],
)
def test_the_way_a_file_was_saved_changes_nothing(text, tmp_path):
    (path := tmp_path / "maze.txt").write_bytes(text.encode())
    assert read_layout(path) == BENCHMARK
    assert np.array_equal(RandomMaze(layout=text).reset()[0], RandomMaze().reset()[0])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"#####\n#S G#\n####\n#####", "row 3, column 5: this row is 4 wide, but most are 5"),
        (b"######\n#S G#\n#####", "row 1, column 6: this row is 6 wide, but most are 5"),
        (b"#####\n\n#S G#\n#####", "row 2, column 1: this row is 0 wide"),
        (b"\n\n#SsG#", "row 3, column 3: a second start; the first is at row 3, column 2"),
        (b"#GSG#", "row 1, column 4: a second goal"),
        (b"  #####\n  #SxG#", "row 2, column 5: unknown character 'x'"),
        (b"#S\tG#", r"row 1, column 3: unknown character '\\t'"),
        (b"#S#G#", "row 1, column 4: the goal cannot be reached from the start at row 1, column 2"),
        (b"S# \n G ", "row 1, column 3: this edge column is blank"),
        (b"# G#", "no start"),
        (b"#S #", "no goal"),
        (b" \n", "the maze is empty"),
        (SMALL.encode("utf-16"), "not UTF-8"),
        pytest.param(b"S" + b" " * 599 + b"G", "601 columns; the limit is 600", id="wide"),
        pytest.param(b"\n" * 1_000_001, "at most 1,000,000 bytes", id="huge"),
    ],
)
def test_a_faulty_file_is_named_with_its_row_and_column(data, message, tmp_path):
    (path := tmp_path / "mine.txt").write_bytes(data)
    with pytest.raises(ValueError, match=rf"mine\.txt: .*{message}"):
        read_layout(path)


@pytest.mark.parametrize(
    ("text", "symbols", "drawing"),
    [
        ("####\n#S.#\n#.G#\n####", None, "####\n#S #\n# G#\n####\n"),
        ("%%%%\n%P.%\n%%%%", {"wall": "%", "start": "P", "goal": "."}, "####\n#SG#\n####\n"),
        ("##B#\n#A #\n####", {"start": "A", "goal": "B"}, "##G#\n#S #\n####\n"),
        ("SFF\nFHF\nHFG", {"floor": "F", "wall": "H"}, "S  \n # \n# G\n"),
        ("1111\n1203\n1111", {"wall": 1, "floor": 0, "start": 2, "goal": 3}, "####\n#S G\n####\n"),
        ("...\n.SG", None, "...\n.SG\n"),
    ],
)
def test_mazes_as_people_draw_them(text, symbols, drawing, tmp_path):
    (tmp_path / "maze.txt").write_text(text)
    assert read_layout(tmp_path / "maze.txt", symbols) == drawing
    np.testing.assert_array_equal(
        RandomMaze(layout=text, symbols=symbols).reset()[0], RandomMaze(layout=drawing).reset()[0]
    )


def test_any_maze_of_dots_reads_back_from_its_drawing():
    rng, count = np.random.default_rng(0), 0
    for _ in range(300):
        grid = rng.choice(list("#..."), rng.integers(2, 5, 2))
        grid.flat[rng.choice(grid.size, 2, replace=False)] = "S", "G"
        try:
            maze = parse_layout("\n".join(map("".join, grid)))
        except ValueError as error:
            assert "cannot be reached" in str(error)
            continue
        again, count = parse_layout(maze.drawing()), count + 1
        assert again.walls.tolist() == (grid == "#").tolist() and again.distances == maze.distances
    assert count > 200


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"layout": "maze.txt"}, "read_layout"),
        ({"layout": "S%G"}, "symbols"),
        ({"layout": "SG", "symbols": {"wal": "%"}}, "did you mean 'wall'"),
        ({"layout": "SG", "symbols": {"wall": "%", "floor": "%"}}, "both wall and floor"),
        ({"layout": "SG", "symbols": "%"}, "must be a table"),
        ({"symbols": {"wall": "%"}}, "needs a layout"),
    ],
)
def test_a_drawing_that_cannot_be_read_points_to_the_remedy(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        RandomMaze(**arguments)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_noise_and_the_television_touch_only_what_is_observed(dtype):
    def views(**noise):
        env = RandomMaze(obs_dtype=dtype, **noise)
        seen = [env.reset(seed=seed % 50)[0] for seed in range(51)]
        assert all(view in env.observation_space for view in seen) and (seen[0] == seen[-1]).all()
        return np.array(seen)[:, 0] / env.observation_space.high.max(), env.unwrapped.walls

    (clean, walls), (noisy, _), (screen, _) = views(), views(noise=0.02), views(television=4)
    assert (noisy - clean)[:, walls].std() == pytest.approx(0.02, rel=0.05)
    flickers = (screen != clean).any(0)
    assert flickers.sum() == 4 and walls[flickers].all()
    assert screen[:, flickers].std() == pytest.approx(12**-0.5, rel=0.1)
