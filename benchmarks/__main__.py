"""python -m benchmarks [NAME...]: runs the named benchmarks, or all, each in a folder of its own."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import tempfile
from pathlib import Path

from tests.support.isolation import isolate

NAMES = (
    *("attached", "uneven", "calls", "all_reduce", "shapes", "trainer", "startup", "scale", "diagnosis"),
    *("long_run", "reading", "search", "sync", "artifact", "tables", "histograms", "run", "report", "cuda"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names, home = parser.parse_args().names or NAMES, Path.cwd()
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()!r}: choose from {', '.join(NAMES)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in names:
        isolate(os.environ)
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{name}: {str(module.__doc__).splitlines()[0]}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            module.main()
            os.chdir(home)


if __name__ == "__main__":
    main()
