import pytest

from sb3_ext.cli.options import parse_pairs, parse_value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-2", -2),
        ("10_000", 10000),
        ("true", True),
        ("False", False),
        ("none", None),
        ("[64, 64]", [64, 64]),
        ("[1,episode]", [1, "episode"]),
        ("{k:8}", {"k": 8}),
        ("approx_rnd", "approx_rnd"),
        ("logs/run-1", "logs/run-1"),
        ("4x4", "4x4"),
        ("'12'", "12"),
    ],
)
def test_values(text, value):
    assert parse_value(text) == value
    assert type(parse_value(text)) is type(value)


def test_dotted_names_nest():
    assert parse_pairs("--agent-arg", ["a.k=8", "a.b.c=x=y", "d = 1"]) == {
        "a": {"k": 8, "b": {"c": "x=y"}},
        "d": 1,
    }


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["gamma"], "NAME=VALUE"),
        (["gamma="], "NAME=VALUE"),
        (["a=1", "a=2"], "twice"),
        (["a=1", "a.b=2"], "twice"),
        (["a=[64,"], "cannot read"),
    ],
)
def test_mistakes(pairs, message):
    with pytest.raises(ValueError, match=message):
        parse_pairs("--agent-arg", pairs)
