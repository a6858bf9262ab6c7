import json
import socket
import sys

import pytest

from ranktrack._model.resources import GPU_FAULT
from tests.cli.histories import ECC, SEGFAULT, History, cause
from tests.cli.incidents import finding
from tests.cli.runs import row
from tests.support.slurm import in_slurm


@pytest.fixture(autouse=True)
def _no_slurm(request, monkeypatch):
    if "jobs" not in request.fixturenames:
        monkeypatch.setenv("PATH", "")


def failures(*attempts, text=SEGFAULT, id="a"):
    """Each attempt is its ranks' hosts and the rank that fails, or None."""
    history = History(id)
    for number, (hosts, rank) in enumerate(attempts):
        causes = [] if rank is None else [cause(10 * number + 5, rank, text)]
        history.attempt(10 * number, 10 * number + 5, *causes, hosts=hosts)


@pytest.mark.parametrize(
    ("attempts", "text", "excluded"),
    [
        ([("abcx", 3), ("xabc", 0), ("abc", None), ("axbc", 1)], SEGFAULT, "x"),
        ([("abx", 2), ("xab", 0)], SEGFAULT, ""),
        ([("aaxx", 3)] * 3, SEGFAULT, "x"),
        ([("abcdefghix", 9), ("xabcdefghi", 0)], SEGFAULT, "x"),
        ([("abcdefghix", 9)] * 20 + [("abcdefghij", 9)], SEGFAULT, ""),  # The bug follows the rank.
        ([("aabbccdd", 0)] * 20, SEGFAULT, ""),
        ([("aaabbbxxx", rank) for rank in [*range(9), *[6, 7, 8] * 3] * 3], SEGFAULT, "x"),
        ([("aabbccdd", rank) for rank in range(8)] * 3, SEGFAULT, ""),
        ([("xxxx", rank) for rank in range(4)] + [("ab", None)], SEGFAULT, ""),
        ([("abcdefghix", 9), ("xabcdefghi", 0)], "ValueError: bad batch", ""),
        ([("abcdefghix", 9), ("xabcdefghi", 0)], "CUDA error: device-side assert triggered", ""),
        ([("abcx", 3)], ECC, ""),
        ([("abcx", 3), ("abcx", 3), ("abyc", 2), ("abyc", 2)], ECC, "x,y"),
        ([("xxxx", 3)] * 5, ECC, ""),
    ],
)
def test_a_repeat_offender_needs_evidence_that_no_rank_number_explains(cli, attempts, text, excluded):
    failures(*attempts, text=text)
    assert cli("hosts", "--exclude").stdout == f"{excluded}\n"


def test_jobs_on_one_host_each_are_compared_across_runs(cli):
    for number in range(3):
        failures(("xx", 1), id=f"bad-{number}")
        failures(("aa", None), id=f"good-{number}")
    assert cli("hosts", "--exclude").stdout == "x\n"


def test_an_attempt_counts_once_for_each_host_over_all_runs(cli):
    times = {"began": 1, "found": 2, "time": 2}
    signs = finding("resource", (2, 3), key=GPU_FAULT, **times), finding("stall", (3,), **times)
    History("a").attempt(0, 5, *signs, cause(5, 3, ECC), hosts="aaxx")
    History("b").attempt(0, 5, finding("stall", (0,), resolved=True, **times), hosts="aaxx")
    History("c").attempt(0, 5, finding("straggler", (1,), **times), hosts=["a", "\x1b[2J"])
    found = {each["host"]: each for each in json.loads(cli("hosts", "--json").stdout)}
    assert [(found[host]["incidents"], found[host]["attempts"]) for host in "ax"] == [(0, 3), (1, 2)]
    output = cli("hosts").stdout
    assert row(output, "x") == ["x", "1", "2", "1", "gpu_fault"]
    assert row(output, "\\x1b[2J") == ["\\x1b[2J", "1", "1", "1", "straggler"]


def test_no_runs_exclude_nothing(cli):
    assert (cli("hosts", "--exclude").stdout, cli("hosts", "--json").stdout) == ("\n", "[]\n")
    cli("hosts", "--exclude", "--json", status=2)


@pytest.mark.slow
def test_sbatch_takes_the_list_with_slurms_own_names_or_with_none(jobs):
    host = socket.gethostname().split(".")[0]
    hosts = [f"{host}.example.org", "retired", "good"]
    failures(*[(hosts, 0), (hosts, 1)] * 2, text=ECC)
    script = f"""
        hosts() {{ {sys.executable} -m ranktrack hosts --exclude "$@"; }}
        sbatch --test-only --exclude="$(hosts --dir none)" --wrap true && echo "took none"
        echo "excluded [$(hosts)]"
        sbatch --test-only --exclude="$(hosts)" --wrap true || true
    """
    output = in_slurm(jobs, script).output
    assert "took none" in output
    assert f"excluded [{host}]" in output
    assert "node configuration is not available" in output  # The only node is excluded.
