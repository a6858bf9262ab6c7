"""Random scripts see the same under the launcher as under `python`, and the run holds what W&B would."""

import ast
import inspect
import json
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import wandb

from ranktrack import list_runs
from ranktrack_integrations._run.wandb import sdk
from tests.run import wandb_scripts as made
from tests.run.common import LOCAL, RUN, wandb_points_in
from tests.run.wandb_scripts import FINAL_STATE, Scripts
from tests.support import standin
from tests.support.jobs import torchrun
from tests.support.readback import wandb_records

OBSERVE = Path(__file__).with_name("scripts") / "observe.py"
OFFLINE = {"WANDB_MODE": "offline"}
SEED = int(os.environ.get("TEST_SEED", 0))

NOT_COMPARED = {
    **dict.fromkeys(
        ["Api", "PublicApi", "InternalApi"], "It is not touched, and talks to W&B: test_wandb_server."
    ),
    "agent": "A sweep needs W&B's server, and is compared in test_wandb_server.",
    "sweep": "As `agent`.",
    "controller": "It is not touched, and talks to W&B.",
    "restore": "It looks in the run's folder first: test_wandb.",
    "link_model": "W&B's registry is not reached. The model is stored, and the link is reported: test_wandb.",
    "attach": "It needs a child: test_wandb.",
    "teardown": "It would end the other scripts of the process: test_wandb.",
    **dict.fromkeys(
        ["Audio", "Video", "Molecule", "Plotly", "Graph", "Classes", "JoinedTable", "EvalTable", "box3d"],
        "The SDK's own class, which needs a further package or is stored as a file, as `Object3D` is.",
    ),
    **dict.fromkeys(["plot_table", "visualize"], "They make what `wandb.plot.line` makes."),
    **dict.fromkeys(
        [
            *("ArtifactTTL", "CommError", "Error", "UsageError", "annotations", "api", "ensure_configured"),
            *("patched", "sagemaker_auth", "termerror", "termlog", "termsetup", "termwarn", "set_trace"),
        ],
        "It is not touched, and has nothing to do with a run.",
    ),
    **dict.fromkeys(
        ["get_url", "get_project_url", "get_sweep_url", "project_name", "starting_step"],
        "Only old versions have it, as another name for a property that is compared.",
    ),
}
"""The public members of `wandb` and `wandb.Run` that no script here uses, and why."""


def scripts_over_everything(seed, only=()):
    """Between them they have every line of the lists, beside random ones."""
    scripts = Scripts(seed)
    logged = [f"wandb.log({values})" for values in made.OTHER_VALUES]
    lines = [*made.READS, *made.REFUSED, *logged, *only]
    return [made.REFUSED_INITS, *(scripts.anything(f"script-{n}", lines[n % 4 :: 4]) for n in range(8))]


def parts_of_resumed_runs(seed):
    """The scripts of two launches."""
    scripts = Scripts(seed)
    where = {"project": "'project'"}
    first = {"name": "'named'", "tags": "['a']", "notes": "'n'", "config": "{'lr': 1, 'net': {'depth': 2}}"}
    defined = scripts.resumed(id="'defined'", name="'defined'", resume="'never'", **where)
    defined[1:1] = ["run.define_metric('a', summary='min,max,mean')", "run.define_metric('b', summary='max')"]
    return [
        scripts.resumed(id="'one'", resume="'allow'", **first, **where),
        ["wandb.init(id='unknown', resume='must', project='project')", "wandb.run"],
        scripts.resumed(id="'one'", resume="'must'", config="{'lr': 2}", **where),
        defined,
    ], [
        scripts.resumed(id="'one'", resume="'allow'", **where),
        [
            "run = wandb.init(id='defined', resume='must', project='project')",
            "summary_of(run)",
            "run.finish()",
        ],
        ["wandb.init(id='one', resume='never', project='project')", "wandb.run"],
    ]


def observe(
    jobs, folder, scripts, *, start=(sys.executable,), flags=None, env=OFFLINE, ranks=1, ending=("", 0)
):
    """What each rank saw. With `flags`, the scripts are launched. `ending` is a last line and its status."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "scripts.json").write_text(json.dumps(scripts))
    launcher = [] if flags is None else [*RUN, *flags]
    command = [*start, *launcher, OBSERVE, "scripts.json", ending[0]]
    job = jobs.run(*command, env=env | LOCAL, cwd=Path(folder).absolute(), check=False)
    assert job.returncode == ending[1], job.output
    seen = [json.loads(Path(folder, f"seen-{rank}.json").read_text()) for rank in range(ranks)]
    return [[list(zip(*pair, strict=True)) for pair in zip(scripts, each, strict=True)] for each in seen]


def assert_same(launched, real):
    for launched_script, real_script in zip(launched, real, strict=True):
        for number, (ours, theirs) in enumerate(zip(launched_script, real_script, strict=True)):
            assert ours == theirs, "after:\n" + "\n".join(line for line, _ in real_script[:number])


def flat(tree, prefix=""):
    found = {}
    for key, value in tree.items():
        found |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return found


def stored_by_wandb(folder):
    """For each name, the points and the exit code of every process that has had that run."""
    found = defaultdict(list)
    for path in sorted(Path(folder).rglob("run-*.wandb"), key=lambda path: path.stat().st_mtime):
        if "latest-run" not in path.parts:
            records = list(wandb_records(path))
            names = [record.run.display_name for record in records if record.HasField("run")]
            codes = [record.exit.exit_code for record in records if record.HasField("exit")]
            if names and codes:
                found[names[0]].append((wandb_points_in(path), codes[0]))
    return found


def assert_holds_the_final_state(run, script):
    """The config, labels and summary that the script saw last under `python`."""
    config, summary, name, notes, tags = json.loads(ast.literal_eval(dict(script)[FINAL_STATE]))
    assert (run.name, run.notes or None, set(run.tags)) == (name, notes, set(tags))
    assert run.params == flat(config)
    summary = {
        key: value for key, value in summary.items() if not (isinstance(value, dict) and "_type" in value)
    }
    for key, value in flat(summary).items():
        metric, _, statistic = key.rpartition(".")
        if statistic == "last":
            assert run.summary[metric] == value
        elif statistic in ("min", "max") and key not in run.summary:
            assert run.summary[f"{metric}.best"] == value
        elif not key.startswith("_"):
            assert run.summary[key] == value or run.summary[key] == pytest.approx(value), key


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["offline", "online"])
def test_scripts_see_and_store_the_same(jobs, mode):
    """Online, `python` gets a server and an account, and the launcher gets neither."""
    is_online = mode == "online"
    scripts = scripts_over_everything(
        SEED + is_online, [] if is_online else made.WITHOUT_A_SERVER + made.FILES
    )
    left_open = "wandb.init(name='left open').log({'a': 1}, step=4)"
    ending = (f"{left_open}; raise KeyError", 1) if is_online else (f"{left_open}; sys.exit(3)", 3)
    with standin.Wandb() as server:
        (real,) = observe(jobs, "real", scripts, env=server.env if is_online else OFFLINE, ending=ending)
    with standin.Wandb() as server:
        env = {"WANDB_BASE_URL": server.url} if is_online else OFFLINE
        (launched,) = observe(jobs, "launched", scripts, flags=[], env=env, ending=ending)

    assert_same(launched, real)
    assert not server.seen
    runs = list_runs("launched/runs")
    expected = stored_by_wandb("real")
    for run in runs:
        ((points, exit_code),) = expected[run.name]
        assert (run.metrics, run.status) == (points, "failed" if exit_code else "finished")
    for run, script in zip(runs[:-1], real[1:], strict=True):
        assert_holds_the_final_state(run, script)
    files = {name for run in runs for name in run.artifacts if not name.startswith("media/")}
    saved = {"saved/one.txt", "two.md", "three.txt"}
    assert is_online or files == saved | {"model", "weights", "code", "alone", "linked", "parts/weights.txt"}


@pytest.mark.slow
def test_resumed_runs_see_and_store_the_same(jobs):
    launches = parts_of_resumed_runs(SEED)
    with standin.Wandb() as server:
        real = [observe(jobs, "real", scripts, env=server.env)[0] for scripts in launches]
    launched = [observe(jobs, "launched", scripts, flags=[], env={})[0] for scripts in launches]

    for ours, theirs in zip(launched, real, strict=True):
        assert_same(ours, theirs)
    (run,) = [run for run in list_runs("launched/runs") if run.id == "one"]
    points = defaultdict(list)
    for path in sorted(Path("real/wandb").glob("run-*/run-one.wandb"), key=lambda path: path.stat().st_mtime):
        for key, found in wandb_points_in(path).items():
            points[key] += found
    assert run.metrics == points
    assert_holds_the_final_state(run, real[1][0])


@pytest.mark.slow
def test_a_restarted_script_sees_a_new_run_whose_steps_go_on(jobs):
    scripts = Scripts(SEED)
    attempts = [scripts.numbers(name, gives_steps=False) for name in ("first", "second")]
    attempts.append(scripts.numbers("third"))
    for lines in attempts:
        lines.insert(1, "run.define_metric('a', summary='min,max,mean,first').name")
        lines.insert(1, "[run.resumed, dict(run.config), summary_of(run), run.config.update({'lr': 1})]")
    attempts[2].insert(3, "run.log({'a': 0}, step=0)")

    (real,) = observe(jobs, "real", attempts)
    launched = [observe(jobs, "launched", [lines], flags=["--run-id", "job"])[0][0] for lines in attempts]

    def without_steps(script):
        return [(line, re.sub(r"_step\W+\d+", "", seen)) for line, seen in script if line != "run.step"]

    assert_same(
        [launched[0], without_steps(launched[1]), launched[2]], [real[0], without_steps(real[1]), real[2]]
    )
    first, second, third = (stored_by_wandb("real")[name][0][0] for name in ("first", "second", "third"))
    offset = first["final"][0][0] + 1
    second = {key: [(step + offset, value) for step, value in points] for key, points in second.items()}
    parts = [first, second, third]
    keys = {key for part in parts for key in part}
    (run,) = list_runs("launched/runs")
    assert run.metrics == {key: [point for part in parts for point in part.get(key, [])] for key in keys}
    values = [value for _, value in run.metrics["a"]]
    stored = [run.summary[f"a.{kind}"] for kind in ("min", "max", "mean", "first")]
    assert stored == pytest.approx([min(values), max(values), sum(values) / len(values), values[0]])


@pytest.mark.slow
def test_each_rank_sees_its_own_run_and_the_points_are_the_means(jobs):
    scripts = [Scripts(SEED + n).numbers(f"script-{n}", gives_steps=n > 0) for n in range(4)]

    real = observe(jobs, "real", scripts, start=torchrun(2), ranks=2)
    launched = observe(jobs, "launched", scripts, start=torchrun(2), flags=[], ranks=2)

    for ours, theirs in zip(launched, real, strict=True):
        assert_same(ours, theirs)
    means = {}
    for name, ((one, _), (other, _)) in stored_by_wandb("real").items():
        means[name] = {
            key: [(step, (a + b) / 2) for (step, a), (_, b) in zip(one[key], other[key], strict=True)]
            for key in one
        }
    assert {run.name: run.metrics for run in list_runs("launched/runs")} == means


def test_every_public_member_and_argument_is_compared_or_has_a_reason():
    scripts = scripts_over_everything(0, made.WITHOUT_A_SERVER + made.FILES)
    scripts += [script for launch in parts_of_resumed_runs(0) for script in launch]
    text = "\n".join([OBSERVE.read_text(), *made.ENDINGS, *(line for script in scripts for line in script)])
    used = set(re.findall(r"\b(?:wandb|run)\.(\w+)", text))
    given = {*made.INIT, *re.findall(r"(\w+)=", "".join(re.findall(r"wandb\.init\(.*", text)))}

    members = {name for name in dir(wandb) if not inspect.ismodule(getattr(wandb, name))} | set(
        dir(wandb.Run)
    )
    assert {name for name in members if not name.startswith("_")} - used - NOT_COMPARED.keys() == set()
    assert used & NOT_COMPARED.keys() == set()
    assert inspect.signature(wandb.init).parameters.keys() - given == set()


def test_the_sdk_has_each_private_function_that_is_wrapped():
    hooks = {name for name, (owner, attribute) in sdk.HOOKS.items() if hasattr(owner, attribute)}

    sdk.check_hooks()
    assert sdk.HOOKS.keys() - hooks <= {"newest version on the server"}
