import gymnasium as gym
import pytest

from sb3_ext.experiments.speed import bench_envs
from sb3_ext.experiments.speed.timing import Comparison


@pytest.fixture
def untimed(monkeypatch):
    """Do each side's work once, and report the units done in place of a rate."""

    def once(task, peer, unit, ours, theirs, seconds):
        return Comparison(task, peer, unit, ours(), theirs())

    monkeypatch.setattr(bench_envs, "compare", once)


def test_both_sides_do_the_same_work(untimed):
    pytest.importorskip("minigrid")
    pytest.importorskip("bsuite")
    done = {row.task: (row.rate, row.peer_rate) for row in bench_envs.measure(1)}
    steps = (500, 500)
    assert done == {
        "maze step": steps,
        "maze render": (10, 10),
        "DeepSea step": steps,
        "swing-up step": steps,
    }
    peer = gym.make(bench_envs.FOUR_ROOMS, render_mode="rgb_array", tile_size=bench_envs.TILE_SIZE)
    peer.reset(seed=0)
    assert peer.render().shape == (722, 722, 3)


def test_a_missing_peer_is_skipped(untimed, monkeypatch):
    monkeypatch.setattr(bench_envs, "find_spec", lambda package: None)
    reasons = [row.skipped for row in bench_envs.measure(1)]
    assert reasons == ["needs pip install minigrid"] * 2 + ["needs pip install bsuite"] * 2
