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
