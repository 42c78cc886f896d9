import copy

import gymnasium as gym
import pytest
import torch as th

from sb3_ext.cli import main
from sb3_ext.experiments.speed import bench_agents, bench_cores, bench_ensemble, bench_envs, bench_models
from sb3_ext.experiments.speed.timing import Comparison


@pytest.fixture
def small(monkeypatch):
    """Do a little of each side's work once, and report the units done in place of a rate."""

    def once(task, peer, unit, ours, theirs, seconds, clock=None):
        return Comparison(task, peer, unit, ours(), theirs())

    def quick(name, env, **overrides):
        return make_quietly(name, env, learning_starts=20, **overrides)

    make_quietly = bench_agents.make_quietly
    monkeypatch.setattr(bench_agents, "SEEDED_TRANSITIONS", 200)
    monkeypatch.setattr(bench_agents, "STEPS", 16)
    monkeypatch.setitem(bench_ensemble.SETTINGS, "n_members", 2)
    for module in (bench_agents, bench_ensemble, bench_models, bench_cores):
        monkeypatch.setattr(module, "compare", once)
    for module in (bench_agents, bench_ensemble):
        monkeypatch.setattr(module, "make_quietly", quick)


@pytest.mark.parametrize("contest", bench_agents.CONTESTS, ids=lambda contest: contest.name)
def test_both_agents_act_greedily_and_update_equally_often(small, contest):
    data = bench_agents.sample_transitions(contest.make_env())
    ours = bench_agents.build_ours(contest, data)
    theirs, updates = bench_agents.build_peer(bench_agents.stock_class(ours), ours, contest, data), []
    for model in (ours, theirs):
        before = model._n_updates
        assert before > 0 and bench_agents.training(model)() == 16
        assert model.replay_buffer.size() * model.n_envs > 200
        updates.append(model._n_updates - before)
    assert updates[0] == updates[1] > 0 and ours.policy.optimizer.state  # Q_task learns too
    for name in ("batch_size", "target_update_interval", "n_envs"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert (theirs.get_vec_normalize_env() is not None) == contest.is_normalised
    if hasattr(theirs, "q_net"):
        assert ours.exploration_rate == theirs.exploration_rate
        own, stock = (
            [p.numel() for name, p in model.q_net.named_parameters() if "hurried" not in name]
            for model in (ours, theirs)
        )
        has_more = ours.loop.memories or ours.policy.ensemble_kwargs
        assert (own == stock) == (type(ours.policy).__name__ != "CnnPolicy" and not has_more)


def test_a_peer_that_is_not_installed_is_named(small, monkeypatch):
    monkeypatch.setattr(bench_agents, "find_spec", lambda name: None)
    rows = [(row.peer, row.skipped) for row in bench_agents.measure(1, "dqn, chain".__eq__)]
    assert rows == [("SB3 DQN", ""), ("SBX DQN", "sbx-rl is not installed")]


def test_both_models_predict_save_and_load_alike(small):
    rows = bench_models.measure(1, lambda name: name.endswith("MountainCar"))
    assert [row.unit for row in rows] == ["calls", "calls", "calls", "files", "files"]
    assert all(row.rate == row.peer_rate > 0 for row in rows)


def test_both_programs_take_a_step(small):
    (row,) = bench_models.measure(1, lambda name: "first step" in name)
    assert row.rate == row.peer_rate == 1


def test_the_row_of_two_cores_leaves_torch_s_threads_as_they_were(small):
    (row,) = bench_cores.measure(1, lambda name: name.endswith("approx-rnd, MountainCar"))
    assert row.rate == row.peer_rate == 16 and th.get_num_threads() == 1


def test_the_seeded_transitions_cover_every_state():
    data = bench_agents.sample_transitions(gym.make("DeepSea-v0", size=20))
    assert len({step.observation.tobytes() for step in data}) == 210
    assert all(step.terminated == step.observation[-1].any() for step in data)


def test_each_side_of_the_ensemble_row_trains_and_copies_its_targets(small):
    model, data = bench_ensemble.build_ensemble("DeepSea 20")
    before, target = model._n_updates, copy.deepcopy(model.q_net_target.trained_parameters())
    assert bench_ensemble.updating(model)() == model._n_updates - before
    assert not th.equal(target[-1], model.q_net_target.trained_parameters()[-1])

    loop = bench_ensemble.MemberLoop(model, data)
    initial = copy.deepcopy(loop.networks)
    for _ in range(bench_ensemble.updates_per_copy(model)):
        loop.work()
    assert len(loop.networks) == 2
    for first, network, target in zip(initial, loop.networks, loop.targets, strict=True):
        assert not th.equal(first[0].weight, network[0].weight)
        assert th.equal(target[0].weight, network[0].weight)


def test_the_command_prints_the_chosen_groups(small, monkeypatch, capsys):
    rows = [
        Comparison("fast", "slow", "steps", 3000, 12.5),
        Comparison("lone", "x", "steps", skipped="absent"),
    ]
    monkeypatch.setattr(bench_envs, "measure", lambda seconds, is_chosen: rows)
    assert main(["bench", "envs", "ensemble"]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "fast steps 3,000 12.5 240.00x slow lone steps x: absent" in out
    assert out.count("torch loop over members") == 3 and "SB3" not in out


@pytest.mark.parametrize("again", [[], ["--only"]])
def test_the_command_times_only_the_chosen_rows(small, capsys, again):
    assert main(["bench", "--only", "*UPDATE, swing-up", *again, "maze step"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "step" in line or "update" in line] == ["maze", "bsp's"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [("agent", "did you mean 'agents'"), ("--seconds 0", "--seconds"), ("--only chain", "matches no row")],
)
def test_a_mistake_is_named(line, cause, capsys):
    assert main(["bench", *line.split()]) == 2
    assert cause in capsys.readouterr().err
