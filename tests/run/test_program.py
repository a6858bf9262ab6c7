"""A launched program behaves as under `python`, and gets a run."""

import os
import signal
import sys
from pathlib import Path

import pytest

from ranktrack import list_runs
from tests.run.common import RUN, launch
from tests.support.jobs import torchrun, until
from tests.support.readback import read_mlflow
from tests.support.runs import the_run

pytestmark = pytest.mark.slow

DESCRIBE = """
import atexit, os, pickle, signal, sys
import secrets

class Own:
    pass

def at_exit():
    print(type(pickle.loads(pickle.dumps(Own()))), sys.argv)

atexit.register(at_exit)
main = sys.modules["__main__"]
print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
print(vars(main) is globals(), type(__loader__), signal.getsignal(signal.SIGPIPE), sys.stdout.errors)
print(secrets.OWN, "torch" in sys.modules, [name for name in os.environ if "RANKTRACK" in name])
"""


@pytest.mark.parametrize("target", [["app/main.py"], ["link.py"], ["app"], ["-m", "app.main"], ["-m", "app"]])
def test_a_program_sees_what_it_sees_under_python(jobs, target):
    Path("app").mkdir()
    for name in ("app/main.py", "app/__main__.py"):
        jobs.script(DESCRIBE, name)
    Path("app/secrets.py").write_text("OWN = 1")
    if "-m" in target:
        Path("app/__init__.py").touch()
        Path("secrets.py").write_text("OWN = 2")
    Path("link.py").symlink_to("app/main.py")
    arguments = [*target, "--dir", "x", "-m", "--", "a b", ""]

    output = jobs.run(sys.executable, *RUN, *arguments).output

    assert output == jobs.run(sys.executable, *arguments).output
    assert (the_run().status, the_run().console) == ("finished", output)
    assert the_run().provenance["command"].startswith(f"python {' '.join(target)} --dir x")


@pytest.mark.parametrize(
    ("source", "status", "cause"),
    [
        ("def train():\n    1 / 0\ntrain()", "failed", "ZeroDivisionError"),
        ("import sys; sys.exit(3)", "failed", "SystemExit: 3"),
        ("import sys; sys.exit('no data')", "failed", "no data"),
        ("import sys; sys.exit()", "finished", ""),
        ("raise KeyboardInterrupt", "killed", "KeyboardInterrupt"),
        ("def (", "failed", "SyntaxError"),
        (
            "import sys; sys.excepthook = lambda *e: print(e[2].tb_lineno); 1 / 0",
            "failed",
            "ZeroDivisionError",
        ),
    ],
)
def test_a_program_ends_as_under_python(jobs, source, status, cause):
    plain = jobs.python(source, check=False)

    job = jobs.run("ranktrack", "run", "script.py", check=False)

    assert (job.returncode, job.output) == (plain.returncode, plain.output)
    shown = jobs.run("ranktrack", "show", "latest", "--json").output
    assert the_run().status == status
    assert cause in shown and "_run/" not in shown


def test_asking_a_script_for_help_leaves_no_run(jobs):
    job = launch(jobs, "import argparse; argparse.ArgumentParser().parse_args()", "--help")

    assert job.output.startswith("usage: script.py")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [(["absent.py"], "no file 'absent.py'"), (["--backend", "wand", "script.py"], "no backend 'wand'")],
)
def test_a_bad_launch_line_is_refused_before_the_script_starts(jobs, arguments, error):
    jobs.script("print('started')")

    job = jobs.run("ranktrack", "run", *arguments, check=False)

    assert job.returncode and error in job.output and "started" not in job.output
    assert not Path("runs").exists()


def test_options_label_the_run(jobs):
    jobs.script("import os; os.mkdir('elsewhere'); os.chdir('elsewhere')")
    options = "--project p --name n --group g --tags a,b --run-id mine --dir kept --rank 0"

    jobs.run("ranktrack", "run", *options.split(), "script.py", env={"RANK": 3, "WORLD_SIZE": 4})

    run = the_run("kept")
    assert (run.project, run.name, run.group, run.tags, run.id) == ("p", "n", "g", ("a", "b"), "mine")


@pytest.mark.parametrize("flag", ["--local_rank=1", "--local-rank=1"])
def test_a_launchers_local_rank_flag_reaches_the_script(jobs, flag):
    job = jobs.run("ranktrack", flag, "run", jobs.script("import sys; print(sys.argv[1:])"), "--own")

    assert job.output == f"{[flag, '--own']}\n"


def test_a_backends_relative_path_is_from_where_the_launch_was(jobs):
    source = "import os; os.mkdir('elsewhere'); os.chdir('elsewhere')"

    launch(jobs, source, env={"RANKTRACK_BACKEND": "mlflow", "MLFLOW_TRACKING_URI": "sqlite:///my.db"})

    assert [run.status for run in read_mlflow(f"sqlite:///{Path.cwd()}/my.db")] == ["finished"]


def test_a_killed_script_keeps_its_output(jobs):
    job = jobs.start(sys.executable, *RUN, jobs.script("import time; print('loading'); time.sleep(200)"))
    until(lambda: any("loading" in run.console for run in list_runs("runs")))

    job.process.send_signal(signal.SIGTERM)

    assert job.wait(check=False).returncode == -signal.SIGTERM
    assert the_run().status == "killed"
    assert the_run().console.startswith("loading\n") and "_run/" not in the_run().console


OWN_TRACKER = """
import torch.distributed as dist
from ranktrack import make_tracker

print("before")
dist.init_process_group("gloo")
with make_tracker(name="own") as tracker:
    tracker.log_metrics({"rank": dist.get_rank()}, 0)
dist.destroy_process_group()
"""


def test_a_script_that_makes_its_own_tracker_gets_one_run(jobs):
    launch(jobs, OWN_TRACKER, start=torchrun(2))

    run = the_run()
    assert (run.name, run.status, run.metrics) == ("own", "finished", {"rank": [(0, 0.5)]})
    assert run.console.count("before") == 2


CRASH = """
import time
import torch.distributed as dist

dist.init_process_group("gloo")
print("hello from", dist.get_rank())
dist.barrier()
if dist.get_rank() == 1:
    raise ValueError("a bad shard")
time.sleep(200)
"""


def test_a_script_that_logs_nothing_gets_every_console_and_the_crashing_ranks_traceback(jobs):
    launch(jobs, CRASH, start=torchrun(2), check=False, env={"RANKTRACK_SYSTEM_METRICS": 1})

    run = the_run()
    shown = jobs.run("ranktrack", "show", "latest").output
    assert run.status == "failed"
    assert "hello from 0" in run.console and "hello from 1" in run.console
    assert "Rank 1" in shown and "ValueError: a bad shard" in shown
    assert any(key.startswith("system/") for key in run.metrics)


THREADS = """
import os, sys
assert "numpy" not in sys.modules
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
print("first line")
import numpy, threadpoolctl
print([pool["num_threads"] for pool in threadpoolctl.threadpool_info()])
"""


def test_a_scripts_first_lines_run_before_numpy_is_loaded(jobs):
    job = launch(jobs, THREADS, env={"OMP_NUM_THREADS": None})

    assert job.output == the_run().console == "first line\n[1]\n"


def test_a_signal_in_the_first_lines_still_gives_a_run(jobs):
    job = launch(
        jobs, "import os, time; print('first'); os.kill(os.getpid(), 15); time.sleep(99)", check=False
    )

    assert (job.returncode, the_run().status) == (-signal.SIGTERM, "killed")
    assert the_run().console.startswith("first\n")


def test_a_console_script_on_the_path_runs_as_from_a_shell(jobs):
    for folder in ("bin", "my-train"):
        Path(folder).mkdir()
    jobs.script(f"#!{sys.executable}\nimport sys; print(sys.argv, sys.path[0])", "bin/my-train").chmod(0o755)
    env = {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}

    job = jobs.run("ranktrack", "run", "my-train", "--lr", "1", env=env)

    assert job.output == the_run().console == jobs.run("my-train", "--lr", "1", env=env).output
    assert "is not a Python script" in jobs.run("ranktrack", "run", "python", "a.py", check=False).output


SITECUSTOMIZE = """
import torch.distributed as dist

def wrapper(*args, original=dist.init_process_group, **kwargs):
    print("wrapped")
    return original(*args, **kwargs)

dist.init_process_group = wrapper
"""


def test_a_wrapper_of_init_process_group_is_kept(jobs):
    Path("site").mkdir()
    jobs.script(SITECUSTOMIZE, "site/sitecustomize.py")
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    """

    assert launch(jobs, source, env={"PYTHONPATH": "site"}).output == "wrapped\n"


def test_a_fork_of_an_unknown_run_is_refused_before_the_script_starts(jobs):
    job = launch(jobs, "print('started')", env={"RANKTRACK_FORK": "typo@1"}, check=False)

    assert job.returncode and "cannot fork typo@1" in job.output and "started" not in job.output
