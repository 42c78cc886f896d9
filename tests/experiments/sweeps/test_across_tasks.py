"""Scores, shared tuning, random search, stored runs and the figures' options, from end to end."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from sb3_ext.experiments.reports.metrics import Metric, Score
from sb3_ext.experiments.sweeps.grids import Range, Search, points
from sb3_ext.experiments.sweeps.stored import read_stored
from sb3_ext.experiments.sweeps.tuning import best_shared_setting

FILE = """\
format = 1
seeds = [0, 1]
budget.steps = 2
eval_episodes = 1
metrics = ["greedy_return"]
curves = ["greedy_return"]
eval_every = "100%"
environments = [
    { id = "known:Paying-v0", label = "low", args.best = 2, score.high = 9 },
    { id = "known:Paying-v0", label = "high", args.best = 8, score = { low = 1, high = 11 } },
]

[[agents]]
name = "known:Constant"
label = "mine"
args.action = 2
"""
TUNED = FILE.replace("[0, 1]", "[1]") + "tune.action = [8, 2]\n[tuning]\nseeds = [0]\nshared = true\n"
OTHER = "--add-agent known:Constant action=7 label=other"


def words(name):
    return {text.strip() for text in ElementTree.parse(Path("out", name)).getroot().itertext()}


@pytest.mark.drawing
def test_an_added_agent_is_scored_beside_the_others_and_the_figures_can_be_restyled(run, rows, hardexplore):
    assert run(FILE, OTHER).status == 0
    scores = {
        (agent, task): score
        for agent, task, score in rows("scores-by-run.csv", "agent", "environment", "score")
    }
    expected = {("mine", "low"): 1, ("mine", "high"): 0.2, ("other", "low"): 4 / 9, ("other", "high"): 0.7}
    assert scores == pytest.approx(expected)
    assert rows("scores.csv", "agent", "statistic", "value")[0] == ["mine", "IQM", pytest.approx(0.6)]
    assert rows("improvement.csv", "agent", "against", "probability") == [["other", "mine", 0.5]]
    assert "| high | greedy_return | 1 | 11 |" in Path("out/results.md").read_text()

    assert (
        hardexplore(
            "plot out --size 5 2.5 --title= --no-captions --name mine $_a_$ --name low L --name other $^$"
        ).status
        == 0
    )
    for stem in ("greedy_return", "scores", "profiles", "improvement"):
        pdf = Path("out", f"{stem}.pdf").read_bytes()
        assert re.search(rb"MediaBox \[ 0 0 360 180 \]", pdf) and b"/Type3" not in pdf
        assert "$_a_$" in words(f"{stem}.svg") and "trial" not in words(f"{stem}.svg")
    assert "L" in words("greedy_return.svg") and r"\$\_a\_\$ & 2 & 0.60" in Path("out/scores.tex").read_text()
    assert "did you mean 'mine'" in hardexplore("plot out --name mien x").err
    assert "cannot both be named 'other'" in hardexplore("plot out --name mine other").err
    assert "environments cannot both be named 'high'" in hardexplore("plot out --name low high").err


def test_a_failed_run_scores_0_and_an_unfinished_seed_is_left_out(run, rows, hardexplore):
    assert "Runs that failed, and so score 0 at most: 4." in run(FILE, OTHER.replace("7", "9")).out
    assert rows("scores.csv", "agent", "value")[4] == ["other", 0]
    next(Path("out").glob("runs/low/mine/seed-1-*/summary.json")).unlink()
    assert "Not scored, until every task has finished: mine, seeds 1." in hardexplore("plot out").out
    assert rows("scores.csv", "agent", "seeds")[0] == ["mine", 1]


def test_a_failed_run_never_beats_a_poor_one(run, rows):
    # 9 fails, and 2 scores -1 and -0.7.
    text = TUNED.replace("[8, 2]", "[9, 2]").replace("score.high = 9", "score = { low = 10, high = 11 }")
    run(text.replace("low = 1, high = 11", "low = 10, high = 20"), OTHER.replace("7", "9"))
    assert rows("results.csv", "setting")[1] == ["action=2"]
    assert rows("scores-by-run.csv", "score") == [[-1], [-0.7]] * 2


@pytest.mark.parametrize("tuned_on", ["low", "high"])
def test_memory_stays_with_its_task_wherever_the_winner_was_tuned(run, rows, tuned_on):
    text = TUNED.replace("args.best = 8", "args.best = 8, memory = true") + f"environments = ['{tuned_on}']"
    assert run(text).status == 0
    configs = [Path("out", folder, "config.json").read_text() for (folder,) in rows("results.csv", "folder")]
    assert [json.loads(config)["settings"]["memory"] for config in configs] == [False, True]


def test_a_score_that_no_run_reports_loses_no_other_table(run, rows):
    printed = run(FILE.replace("format = 1", "format = 1\nscore.metric = 'greedy_success_rate'")).out
    assert "There are no scores: cannot score low" in printed and len(rows("results.csv", "seed")) == 4


def test_a_tuned_agent_is_not_merged_with_the_point_of_a_grid(run, rows):
    run(TUNED, "--add-agent known:Constant label=mine grid.action=[8,2] --only low")
    assert rows("summary.csv", "agent", "runs") == [
        [f"mine ({text})", 1] for text in ("action=8", "action=2", "tuned to action=2")
    ]
    assert Path("out/results.md").read_text().count("| yes |") == 1


def test_an_added_agent_outlasts_only_and_latex_names_a_cut(run, rows):
    run(FILE, f"{OTHER} --only mine --only low --seeds 1 --steps 1")
    assert rows("results.csv", "agent") == [["other"], ["mine"]]
    assert {path.read_text().split(" 1")[0] for path in Path("out").glob("*.tex")} == {"% trial (cut at"}


def test_an_added_bonus_runs_under_dqn(run, rows):
    assert run(FILE, "--add-agent sb3_ext:E3B reward_coef=0.5 seeds=[4] --only low").status == 0
    agent, seed, folder = rows("results.csv", "agent", "seed", "folder")[0]
    settings = json.loads(Path("out", folder, "config.json").read_text())["settings"]
    assert (agent, seed, settings["reward_coef"]) == ("sb3_ext:E3B (reward_coef=0.5)", 4, 0.5)
    assert settings["bonus"].endswith(":E3B") and settings["two_values"]


def test_shared_tuning_picks_one_setting_whichever_environments_are_reported(run, rows):
    run(TUNED, "--only high")  # 2 scores 1 and 0.2; 8 scores 1/3 and 0.8
    assert rows("results.csv", "environment", "setting") == [["high", "action=2"]]
    run(TUNED + 'environments = ["high"]')
    assert rows("results.csv", "environment", "setting") == [["low", "action=8"], ["high", "action=8"]]


def test_without_scores_the_best_mean_rank_wins():
    metric = Metric("greedy_return")
    trials = {task: {"a": [[a]], "b": [[b]]} for task, a, b in [("x", 100, 1), ("y", 1, 2), ("z", 1, 2)]}
    assert best_shared_setting([metric], trials, {}) == "b"
    assert best_shared_setting([metric], trials, dict.fromkeys(trials, Score(metric, 0, 100))) == "a"


def test_a_random_search_is_seeded_and_keeps_its_draws_as_it_grows():
    tune = {"a": "loguniform(1e-4, 1)", "b": {"c": "integers(1, 3)"}, "d": ["x", "y"]}

    def drawn(*search, **more):
        return [dict(items) for _, items in points({"tune": tune | more}, "tune", Search(*search))]

    many = drawn(400)
    assert drawn(5) == many[:5] != drawn(5, 1)
    assert [point["a"] for point in drawn(5, e="uniform(0, 1)")] == [point["a"] for point in many[:5]]
    assert {point["b.c"] for point in many} == {1, 2, 3} and {point["d"] for point in many} == {"x", "y"}
    assert np.quantile(np.log10([point["a"] for point in many]), [0, 0.5, 1]) == pytest.approx(
        [-4, -2, 0], abs=0.3
    )


def test_a_narrow_range_keeps_its_digits():
    assert Range.parse("uniform(0.99, 0.999)").at(0.5) == 0.9945
    assert Range.parse("loguniform(0.001, 1)").at(0.5) == 0.0316


def test_stored_runs_stand_in_only_where_nothing_differs(run, rows):
    text = "stored = 'done.jsonl'\n" + TUNED
    assert run(text, "--store own/done.jsonl --dry-run").status == 0 and not Path("own/done.jsonl").exists()
    assert "now holds 6 runs" in run(text, "--store own/done.jsonl").out
    trained, lines = rows("scores.csv", "value"), Path("own/done.jsonl").read_text()
    Path("out").rename("first")

    printed = run(text).out
    assert "Runs: 6 from the stored results" in printed and "taken from done.jsonl" in printed
    assert rows("scores.csv", "value") == trained and not list(Path("out").rglob("model.zip"))
    assert "Runs: 6 already finished" in run(text, "--dry-run").out
    assert "stored" not in run(text, "--dry-run --rerun").out
    assert "already finished" not in run(TUNED, "--dry-run").out
    assert (
        "4 runs in own/done.jsonl have other settings"
        in run(text.replace("steps = 2", "steps = 3"), "--dry-run").out
    )
    for old, new, reason in [
        ('"gym-hardexplore": "', '"gym-hardexplore": "9', "are from version 9"),
        ('"settings": {"action": 2', '"settings": {"action": 3', "have other settings"),
        ('"revision": 0', '"revision": 9', "have other settings or code"),
        ('"known": "', '"known": "0', "have other settings or code"),
        ('"modules"', '"unrecorded"', "have other settings or code"),
    ]:
        Path("own/done.jsonl").write_text(lines.replace(old, new))
        assert reason in run(text, "--dry-run").out

    Path("own/done.jsonl").write_bytes(b"\xef\xbb\xbf" + lines.replace("\n", "\r\n\r\n").encode())
    assert "Runs: 6 already finished" in run(text, "--dry-run").out
    Path("own/done.jsonl").write_text(lines.replace('"torch": "', '"torch": "0'))
    assert "The runs differ in their versions of torch" in run(text, OTHER).out
    Path("own/done.jsonl").write_text(lines[:-9])
    assert "done.jsonl, line 6, cannot be read" in run(text).err
    first = json.loads(lines.splitlines()[0])
    for damage in ({"evaluations": 5}, {"evaluations": []}, {"config": first["config"] | {"versions": []}}):
        Path("own/done.jsonl").write_text(json.dumps(first | damage))
        assert "line 1, cannot be read" in run(text).err


def test_a_file_that_is_not_of_runs_is_never_stored_into(run):
    assert "cannot be read as a stored run" in run(FILE, "--store own/known.py").err
    assert not Path("out").exists()


def test_any_logged_value_is_a_curve(run, rows):
    text = FILE.replace('curves = ["greedy_return"]', 'curves = ["rollout/ep_len_mean", "log:nothing"]')
    assert "log:nothing is empty. The runs logged: exploration/unique_states" in run(text, "--seeds 1").out
    assert rows("log-rollout-ep-len-mean.csv", "median")[-1] == [1]


def test_light_heatmaps_are_on_white(hardexplore):
    hardexplore("run demo --quick --out out")
    corners = []
    for flag in ("--light", "--no-light"):
        hardexplore(f"plot out {flag}")
        corners.append(Image.open(next(Path("out").glob("visits-*.png"))).getpixel((0, 0)))
    assert corners[0] == (255, 255, 255) and max(corners[1]) < 50


def test_stored_runs_of_the_first_format_open():
    path = Path(__file__).parents[2] / "fixtures" / "stored-runs.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(lines) == 3
    for run, line in zip(read_stored(path).values(), lines, strict=True):
        assert run.summary == line["summary"]
        assert run.data(Path()).evaluations.to_numpy().tolist() == line["evaluations"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (", score.high = 9", "", "'low' has no score"),
        ("score.high = 9", "score.low = 9", "high is missing"),
        ("score.high = 9", "score.high = -1", "more is better for greedy_return"),
        ("score.high = 9", "score = { metric = 'steps', low = 9, high = 1 }", "low is scored by steps"),
        ('eval_every = "100%"', "", "needs eval_every"),
        ("shared = true", "environments = ['low']", "needs shared = true"),
        ("shared = true", "shared = true\nenvironments = ['lwo']", "did you mean 'low'"),
        ("shared = true", "samples = 4", "need a range"),
        ("[8, 2]", "'loguniform(0, 1)'", "needs 0 < low < high"),
        ("[8, 2]", "'unifrom(0, 1)'", "did you mean 'uniform'"),
        ("[8, 2]", "'integers(1e1, 20)'", "must be plain whole numbers"),
        ("[8, 2]", "'8'", "give a list, or a range"),
        ("format = 1", "format = 1\nfigures.size = 5", "a width and a height"),
        ("format = 1", "format = 1\nfigures.names.mien = 'x'", "did you mean 'mine'"),
        ("format = 1", "format = 1\nstored = 'none.jsonl'", "none.jsonl"),
        ('metrics = ["greedy_return"]', 'metrics = ["greedy_return", "bsuite_score"]', "have a bsuite_score"),
    ],
)
def test_a_mistake_is_named_before_anything_trains(run, old, new, message):
    assert message in run(TUNED.replace(old, new)).err
    assert not Path("out").exists()


def test_an_agent_may_be_scored_by_sampling(hardexplore):
    Path("ppo.toml").write_text(
        'format = 1\nseeds = [0]\nbudget.steps = 8\nmetrics = ["greedy_return"]\n'
        'environments = [{ id = "CartPole-v1" }]\n'
        'agents = [{ name = "ppo", n_envs = 1 }, { name = "ppo", n_envs = 1, label = "b", sample = true }]'
    )
    assert hardexplore("run ppo.toml --out out").status == 0
    likeliest, drawn = pd.read_csv("out/results.csv")["greedy_return"]
    assert 15 < drawn < 35 and drawn != likeliest  # an untrained policy is all but uniform
