from xml.etree import ElementTree

import pytest

from tests.cli.runs import record, row


@pytest.fixture(autouse=True)
def _two_runs(_own_folder):
    record("a", {"loss": [(0, 4.0), (90, 3.0)]}, params={"lr": 0.1, "seed": 1, "amp": True})
    record(
        "b",
        {"loss": [(0, 2.0), (90, 0.5)], "acc": [(0, 0.9)]},
        params={"lr": 0.2, "seed": 1, "amp": 1, "x": None},
    )


def test_only_the_params_that_differ_are_shown(cli):
    output = cli("compare", "a", "b").stdout
    assert [row(output, name)[1:] for name in ("lr", "amp", "x")] == [
        ["0.1", "0.2"],
        ["true", "1"],
        ["-", "null"],
    ]
    assert "seed" not in output
    assert (row(output, "loss"), row(output, "acc")) == (["loss", "3", "0.5"], ["acc", "-", "0.9"])
    assert "no params differ" in cli("compare", "a", "a").stdout


def test_without_colours_each_curve_is_drawn_with_its_runs_mark(cli):
    output = cli("compare", "a", "b", "-m", "loss").stdout
    assert (row(output, "#1")[1], row(output, "#2")[1]) == ("a", "b")
    assert 0 < output.index("11111") < output.index("22222")


def test_many_runs_get_several_tables(cli):
    output = cli("compare", *"ab" * 5).stdout
    assert sum(line.split().count("0.2") for line in output.splitlines() if line.startswith("lr")) == 5


@pytest.mark.slow
def test_the_picture_names_each_run_and_metric(cli):
    cli("compare", "a", "b", "--plot", "both.svg")
    assert {"a", "b", "loss", "acc"} <= set(ElementTree.parse("both.svg").getroot().itertext())
    assert "cannot write no/both.png" in cli("compare", "a", "b", "--plot", "no/both.png", status=1).stderr


def test_six_runs_fit_into_80_columns_with_whole_numbers(cli):
    key = "validation/perplexity_on_held_out_books"
    for index in range(6):
        params = {
            "lr": 10 ** (-4.5 - index),
            "eps": 0.123456 + index / 1e6,
            "data": f"/scratch/me/sets/v{index}",
        }
        record(f"r{index}", {key: [(0, -1.2345e-5)]}, params=params)
    output = cli("compare", *(f"r{index}" for index in range(6))).stdout
    lines = output.splitlines()
    assert max(map(len, lines)) <= 80
    assert row(output, "lr")[1:] == [f"3.162e-{5 + index:02}" for index in range(6)]
    assert len(set(row(output, "eps")[1:])) == 6
    assert row(output, "data")[1:] == [f"…v{index}" for index in range(6)]
    assert lines[lines.index(key) + 1].split() == ["-1.234e-05"] * 6
