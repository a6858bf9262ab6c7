"""Writes down what the installed ranktrack offers its users, one thing a line.

For a release's snapshot, run it with that release and all the frameworks installed:

    python tests/released/surface.py tests/released/surface-VERSION.txt
"""

import dataclasses
import importlib
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import ranktrack

PACKAGES = ("ranktrack", "ranktrack.backends", "ranktrack_integrations")


class Opaque:
    """Stands for a default that has no literal."""

    def __repr__(self):
        return "..."


def signature(function):
    def bare(parameter):
        is_literal = isinstance(parameter.default, str | int | float | tuple | None)
        keeps_default = is_literal or parameter.default is parameter.empty
        return parameter.replace(
            annotation=parameter.empty, default=parameter.default if keeps_default else Opaque()
        )

    return inspect.Signature([bare(each) for each in inspect.signature(function).parameters.values()])


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("ranktrack")


def public(names):
    return [name for name in names if not name.startswith("_") or name in ("__enter__", "__exit__")]


def describe(name, thing):
    yield f"name {name}"
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        yield f"call {name}{signature(thing)}"
    elif inspect.isclass(thing):
        is_made_by_users = thing not in (ranktrack.Run, ranktrack.Tracker, ranktrack.Backend)
        if is_made_by_users and is_ours(thing.__init__):
            yield f"call {name}{signature(thing)}"
        fields = (
            [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        yield from (f"field {name}.{field}" for field in public(fields))
        for member in public({member for base in thing.__mro__ if is_ours(base) for member in vars(base)}):
            if member not in fields:
                yield from describe(f"{name}.{member}", getattr(thing, member))


def python_names():
    for package in map(importlib.import_module, PACKAGES):
        children = public(found.name for found in pkgutil.iter_modules(package.__path__))
        for module in [
            package,
            *(importlib.import_module(f"{package.__name__}.{name}") for name in children),
        ]:
            defined = [name for name, thing in vars(module).items() if is_ours(thing)]
            for name in getattr(module, "__all__", public(defined)):
                yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def use():
    """Makes a run, and describes what that involves: the variables that are read, the tracker and the run."""
    names, read = set(), type(os.environ).__getitem__
    with mock.patch.object(type(os.environ), "__getitem__", lambda *args: names.add(args[1]) or read(*args)):
        tracker = ranktrack.make_tracker(params={"lr": 0.1})
    yield from (f"variable {name}" for name in names if str(name).startswith("RANKTRACK_"))
    tracker.log_metrics({"loss": 1.0})
    for member in public(vars(ranktrack.Tracker)):
        yield from describe(f"tracker.{member}", getattr(tracker, member))
    tracker.finish("failed")
    yield from (f"name ranktrack.Run.{name}" for name in public(vars(ranktrack.read_run(tracker.run_dir))))


def output(program, *arguments):
    return subprocess.check_output(
        [Path(sys.executable).with_name(program), *arguments], text=True, timeout=120
    )


def commands(*words):
    command = " ".join(words)
    options, _, children = output(*words, "--help").partition("\nOptions:\n")[2].partition("\nCommands:\n")
    yield f"command {command}"
    for flags, value in re.findall(r"^  ((?:-[\w-]+(?:, | / )?)+)( \S)?", options, re.M):
        yield from (
            f"flag {command} {flag}{' VALUE' * bool(value)}" for flag in re.findall(r"-[\w-]+", flags)
        )
    for child in re.findall(r"^  (\w+)", children.partition("\n\n")[0], re.M):
        yield from commands(*words, child)


def json_fields(path, value):
    if isinstance(value, list):
        for item in value:
            yield from json_fields(f"{path}[]", item)
    elif isinstance(value, dict) and not path.endswith("provenance"):  # which differs between machines
        for key, item in value.items():
            yield f"json {path}.{key}"
            yield from json_fields(f"{path}.{key}", item)


def surface():
    yield from use()
    for command in (["ls"], ["show", "latest"], ["export", "latest"]):
        yield from json_fields(command[0], json.loads(output("ranktrack", *command, "--json")))
    for point in distribution("ranktrack").entry_points:
        point.load()
        yield f"entry-point {point.group} {point.name}"
        if point.group == "console_scripts":
            yield from commands(point.name)
    yield from python_names()


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    os.environ["RANKTRACK_SYSTEM_METRICS"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        target.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
