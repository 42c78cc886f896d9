import csv

import numpy as np
import pytest

from sb3_ext.experiments.reports.look import Look
from sb3_ext.experiments.reports.metrics import Metric, RunData
from sb3_ext.experiments.reports.plots import Comparison
from sb3_ext.experiments.reports.report import write_report
from sb3_ext.experiments.reports.tables import summarise
from sb3_ext.experiments.runs import folder as files

LABEL = "=a|b $^$ ../c"


def make_run(folder, first_seen=(0, 5, 12), returns=(0, 2, 7), **summary):
    """Three episodes of ten steps, in an environment of four states."""
    folder.mkdir()
    files.write_json(folder / files.CONFIG, {"n_states": 4, "run": {"budget": {"steps": 30}}})
    counts = {"steps": 30, "episodes": 3, "unique_states": len(first_seen)}
    files.write_json(folder / files.SUMMARY, counts | summary)
    files.write_csv(folder / files.STATES, ["step"], [[step] for step in first_seen])
    files.write_csv(folder / files.EPISODES, ["step", "return"], zip([10, 20, 30], returns, strict=True))
    return RunData(folder)


@pytest.mark.parametrize(
    ("metric", "value"),
    [
        ("steps_to_states(2)", 5),
        ("steps_to_states(75%)", 12),
        ("steps_to_states(all)", "unsolved"),
        ("states_at_step(11)", 2),
        ("states_at_step(12)", 3),
        ("first_episode_above(-0.5)", 1),
        ("first_episode_above(2)", 3),
        ("first_episode_above(7)", "unsolved"),
        ("first_step_above(2)", 30),
        ("first_step_above(7)", "unsolved"),
        ("episodes_above(0)", 2),
        ("episodes_above(7)", 0),
        ("time_to_learn", "unsolved"),
        ("regret", "n/a"),
        ("steps", 30),
    ],
)
def test_metrics(tmp_path, metric, value):
    assert Metric.parse(metric).value(make_run(tmp_path / "run", time_to_learn=None)) == value


def test_curves_by_step_and_by_episode(tmp_path):
    run = make_run(tmp_path / "run")
    assert list(run.curve("unique_states", "steps", np.array([0, 4, 5, 99]))) == [1, 1, 2, 3]
    assert list(run.curve("unique_states", "episodes", np.array([0, 1, 2, 99]))) == [1, 2, 3, 3]
    np.testing.assert_equal(run.curve("return", "steps", np.array([9, 10, 20, 30])), [np.nan, 0, 1, 3])


@pytest.mark.parametrize(
    ("metric", "values", "text"),
    [
        ("time_to_learn", [100, 3000, 200], "200 (100 to 3,000)"),
        ("time_to_learn", [100, "unsolved", 200], "200 (100 to unsolved), 2 of 3"),
        ("time_to_learn", [100, "unsolved"], "unsolved (100 to unsolved), 1 of 2"),
        ("time_to_learn", ["unsolved", "unsolved"], "unsolved, 0 of 2"),
        ("greedy_return", [11, "failed", 0.109], "0.109 (failed to 11), 2 of 3"),
        ("greedy_return", [0.99], "0.99"),
        ("regret", ["n/a", "n/a"], "n/a"),
    ],
)
def test_a_run_without_a_value_ranks_worst(metric, values, text):
    assert summarise(Metric(metric), values) == text


def test_one_seed_has_no_band_and_three_have_a_median(tmp_path):
    runs = [make_run(tmp_path / str(count), first_seen=range(count)) for count in (1, 2, 4)]
    panels = {"one": {"a": runs[:1]}, "three": {"b": runs, "a": runs}}
    comparison = Comparison(Look(), "unique_states", "se", panels, {}, ["a", "b"])
    one, three = comparison.figure().axes
    assert (len(one.collections), len(three.collections)) == (0, 2)
    assert three.lines[0].get_ydata()[-1] == 2
    assert one.lines[0].get_color() == three.lines[1].get_color() != three.lines[0].get_color()


@pytest.mark.drawing
def test_awkward_labels_stay_text_and_no_run_is_dropped(tmp_path):
    make_run(tmp_path / "0")
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / files.ERROR).touch()
    runs = [{"environment": LABEL, "agent": LABEL, "seed": seed, "folder": str(seed)} for seed in range(3)]
    manifest = {"title": LABEL, "metrics": ["steps"], "curves": ["return"], "runs": runs}
    manifest |= {"band": "se", "scaling": None, "trials": []}
    files.write_json(tmp_path / files.MANIFEST, manifest)

    report = write_report(tmp_path)  # "$^$" would not draw as mathematics

    assert report.table[1][:3] == [LABEL, LABEL, "1 of 3 finished"]
    assert [path.name for path in report.paths if path.exists()] == [
        "results.csv",
        "summary.csv",
        "results.md",
        "results.tex",
        "return.png",
        "return.svg",
        "return.pdf",
        "return.csv",
    ]
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert [row["steps"] for row in rows] == ["30", "failed", "unfinished"]
    assert rows[0]["agent"] == f"'{LABEL}"
    assert r"| =a\|b \$^\$ ../c | 0; 1; 2 | 30; failed; unfinished |" in (tmp_path / "results.md").read_text()
