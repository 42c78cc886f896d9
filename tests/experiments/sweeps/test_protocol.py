"""Tuning, scaling and labels from end to end, with the user's own environment, whose results are known."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

FILE = """\
format = 1
seeds = [100, 101]
budget.episodes = 2
eval_episodes = 1
metrics = ["greedy_return"]
curves = ["return"]

[[environments]]
id = "known:Paying-v0"

[[agents]]
name = "known:Constant"
label = "mine"
"""
TUNED = FILE + "args.action = 1\ntune.action = [2, 7, 4]\n[tuning]\nseeds = [0]"


def test_the_winner_of_the_tuning_seeds_runs_on_the_others(run, rows):
    assert "Runs: 3 new, 2 after tuning" in run(TUNED).out
    assert rows("tuning.csv", "seed", "greedy_return") == [[0, 2], [0, 7], [0, 4]]
    assert rows("results.csv", "setting", "seed", "greedy_return") == [
        ["action=7", 100, 2],
        ["action=7", 101, 2],
    ]
    assert "| mine (action=7) | 1 | 7 | yes |" in Path("out/results.md").read_text()
    assert "Runs: 5 already finished\n" in run(TUNED, "--dry-run").out

    assert "(not tuned)" in run(TUNED, "--no-tuning --seeds 1").out
    assert rows("results.csv", "seed", "greedy_return") == [[100, 8]]
    assert not Path("out/tuning.csv").exists()


def test_a_setting_that_fails_is_reported_and_cannot_win(run, rows):
    assert run(TUNED.replace("[2, 7, 4]", "[9, 4]"), "--seeds 1").status == 1
    assert rows("tuning.csv", "status") == [["failed"], ["finished"]]
    assert rows("results.csv", "setting", "status") == [["action=4", "finished"]]


def test_without_a_winner_the_reported_runs_stay_unfinished(run, rows):
    assert run(TUNED.replace("[2, 7, 4]", "[9]")).status == 1
    assert rows("results.csv", "status") == [["unfinished"], ["unfinished"]]


def test_tuning_by_a_metric_that_the_environment_lacks_is_refused(run):
    assert "only DeepSea has a time_to_learn" in run(TUNED + '\nmetrics = ["time_to_learn"]').err
    assert not Path("out").exists()


def test_plot_fits_the_exponent_of_a_finished_sweep(run, hardexplore, rows):
    assert run(FILE.replace("[[agents]]", "grid.size = [1, 2, 4]\n[[agents]]"), "--seeds 1").status == 0
    assert "2.00 ± 0.00" in hardexplore("plot out --scaling size --metric steps --reference 3").out
    assert rows("scaling.csv", "size", "median", "exponent") == [[1, 2, 2], [2, 8, 2], [4, 32, 2]]
    assert "did you mean 'size'" in hardexplore("plot out --scaling sise --metric steps").err
    assert "name the argument with --scaling" in hardexplore("plot out --metric steps").err


def test_a_size_whose_runs_left_only_an_error_stays_in_the_scaling_table(run, hardexplore, rows):
    text = FILE.replace("[[agents]]", "grid.size = [1, 2, 4]\n[[agents]]")
    run(text, "--seeds 1")
    (folder,) = Path("out").glob("runs/*size-4/*/*")
    for path in folder.iterdir():
        path.unlink()
    (folder / "error.txt").write_text("as a run that fails on Ray leaves it")
    hardexplore("plot out --scaling size --metric steps")
    assert rows("scaling.csv", "size", "runs_with_value") == [[1, 1], [2, 1], [4, 0]]
    assert "Runs: 2 already finished, 1 new\n" in run(text, "--seeds 1 --dry-run").out


def test_a_run_that_was_resumed_to_another_budget_is_trained_again(run, hardexplore):
    run(FILE, "--seeds 1")
    (summary,) = Path("out").glob("runs/*/*/*/summary.json")
    summary.unlink()
    assert hardexplore(f"train --resume {summary.parent} --episodes 1").status == 0
    assert "1 whose budget, agent, defaults or own code have changed" in run(FILE, "--seeds 1").out
    assert json.loads(summary.read_text())["episodes"] == 2


def test_a_regret_plot_without_any_regret_says_so(run):
    assert "The regret plot is empty" in run(FILE.replace('["return"]', '["regret"]'), "--seeds 1").out


def test_features_are_found_in_the_current_folder(run, hardexplore):
    Path("own_features.py").write_text("import numpy\ndef phi(observation): return numpy.eye(2)")
    result = hardexplore("train rlsvi DeepSea-v0 --agent-arg features=own_features:phi --steps 20 --out one")
    sys.modules.pop("own_features", None)
    assert result.status == 0


@pytest.mark.drawing
def test_hostile_labels_stay_text_in_paths_plots_and_tables(run, tmp_path, rows):
    labels = ["../../up", "/root", r"$\frac$ <b>", "a|b", "=1+1", "_hidden"]
    text = FILE.split("[[agents]]")[0].replace("curves", "title = '$^$'\ncurves")
    text += "label = '=../$^$'\nargs.size = 1\n[scaling]\nargument = 'size'\nmetric = 'steps'\n"
    text += "".join(f"[[agents]]\nname = 'known:Constant'\nlabel = '{label}'\n" for label in labels)

    result = run(text, "--seeds 1")

    assert result.status == 0
    assert all(label in result.out.split("Environment")[1] for label in labels)
    assert {path.name for path in tmp_path.iterdir()} == {"own", "out"}
    assert len(list(tmp_path.glob("out/runs/unnamed/*/seed-100-*/summary.json"))) == len(labels)
    for name in ("results.csv", "summary.csv", "return.csv", "scaling.csv"):
        assert {agent for (agent,) in rows(name, "agent")} == {*labels, "'=1+1"} - {"=1+1"}
    assert set(ElementTree.parse("out/return.svg").getroot().itertext()) >= {*labels, "$^$", "=../$^$"}
    scaling_words = set(ElementTree.parse("out/scaling.svg").getroot().itertext())
    assert scaling_words >= {f"{label}: no fit" for label in labels}
    page = Path("out/results.md").read_text()
    assert all(f"| {cell} |" in page for cell in (r"\$\\frac\$ \<b\>", r"a\|b", r"\_hidden", r"=../\$^\$"))
