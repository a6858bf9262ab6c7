import json
import subprocess
import sys

import pytest

from tests.cli.runs import record

COMMANDS = ["ls", "show", "why", "ranks", "hosts", "compare", "report", "export", "sync", "doctor"]


def shown_id(cli, *words):
    return json.loads(cli(*words, "--json").stdout)["id"]


def test_a_run_is_a_folder_an_id_a_name_a_prefix_or_the_latest(cli):
    folder = record("alpha")
    record("alpha-2")
    record("beta", name="gpt/small").rename("runs/renamed")
    asked = [folder, "runs/alpha/", "alpha", "alpha-", "b", "beta", "renamed", "latest", "gpt/small"]
    found = [shown_id(cli, "show", name) for name in asked]
    assert found == ["alpha"] * 3 + ["alpha-2"] + ["beta"] * 5


@pytest.mark.parametrize("command", ["show", "why", "ranks", "compare", "export", "sync", "rm"])
@pytest.mark.parametrize(
    ("run", "words"),
    [
        ("nothing", "there is no run 'nothing'"),
        ("a", "choose from a1, a2"),
        ("nice", "2 runs have the name 'nice': choose from a1, a2"),
        ("some/folder", "not a run folder"),
        ("", "not a run folder"),
    ],
)
def test_a_run_that_cannot_be_found_is_explained(cli, command, run, words):
    record("a1", {}, name="nice")
    record("a2", {}, name="nice")
    result = cli(command, run, status=1)
    assert words in result.stderr
    assert not result.stdout


def test_dir_works_before_or_after_the_command_and_beats_the_variable(cli, monkeypatch):
    record("given", dir="here")
    record("variable", dir="there")
    assert "--dir or RANKTRACK_DIR" in cli("show", "latest", status=1).stderr
    monkeypatch.setenv("RANKTRACK_DIR", "there")
    assert shown_id(cli, "show", "latest") == "variable"
    assert shown_id(cli, "--dir", "here", "show", "latest") == "given"
    assert shown_id(cli, "show", "latest", "--dir", "here") == "given"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(cli, command):
    assert command in cli("--help").stdout
    assert "--dir" in cli(command, "-h").stdout


def test_a_newer_format_is_refused_by_name(cli):
    summary = record("a") / "run.json"
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"format": 99}))
    assert "format 99" in cli("show", "a", status=1).stderr
    assert "format 99" in cli("ls").stderr


@pytest.mark.slow
def test_no_command_imports_torch_or_an_sdk(jobs):
    record("a")
    jobs.python(
        """
        import sys
        from ranktrack._cli.arguments import ranktrack

        def loaded_after(*commands):
            for command in commands:
                try:
                    ranktrack(command.split())
                except SystemExit as end:
                    assert not end.code, command
            return set(sys.modules)

        assert not loaded_after("--help") & {"rich", "plotext", "matplotlib"}
        assert not loaded_after("ls", "doctor", "export a", "sync a --to tensorboard") & {"plotext"}
        assert not loaded_after("why a", "ranks a") & {"plotext"}
        heavy = {"torch", "comet_ml", "wandb", "mlflow", "tensorboard", "matplotlib"}
        assert not loaded_after("show a", "compare a a") & heavy
        """
    )


@pytest.mark.slow
@pytest.mark.parametrize("command", ["ls", "show a", "export a"])
def test_a_closed_pipe_ends_it_quietly(command):
    record("a")
    words = [sys.executable, "-m", "ranktrack", *command.split()]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.communicate(timeout=90)[1] == b""


@pytest.mark.slow
def test_a_terminal_without_unicode_still_gets_curves(jobs):
    record("a", name="größe")
    output = jobs.run("ranktrack", "show", "a", env={"PYTHONIOENCODING": "ascii"}).output
    assert r"gr\xf6\xdfe" in output
    assert "***" in output
    assert r"\u" not in output
