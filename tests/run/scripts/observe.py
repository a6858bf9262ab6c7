"""Runs the scripts in a JSON file line by line, and writes down what each line gives or raises.

The second argument is a last line, which may end the process.
"""

import copy
import json
import os
import pickle
import pickletools
import re
import signal
import sys
import warnings
from pathlib import Path

import numpy as np
import wandb

CLOCKS = {"_runtime", "_timestamp", "_wandb"}
RANDOM = {"artifact_path", "_latest_artifact_path", "previous_increments_paths"}


def plain(value):
    """Without what differs between two runs under `python` too."""
    if isinstance(value, dict):
        return {key: "..." if key in CLOCKS | RANDOM else plain(value[key]) for key in sorted(value)}
    if isinstance(value, float):
        return float(f"{value:.12g}")
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, str | int):
        return value
    return f"{type(value).__module__}.{type(value).__name__}"


def summary_of(run):
    return {key: run.summary.get(key) for key in run.summary.keys()}  # noqa: SIM118 - it is no mapping


def modules_in_pickle(value):
    """What a process has to import in order to load it."""
    texts = [
        argument for _, argument, _ in pickletools.genops(pickle.dumps(value)) if isinstance(argument, str)
    ]
    return sorted({text for text in texts if re.fullmatch(r"(wandb|ranktrack\w*)(\.\w+)+", text)})


def handlers():
    return [str(signal.getsignal(number)) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return str(path)


def artifact_with(name, text):
    artifact = wandb.Artifact(name, "model")
    with artifact.new_file("weights.txt") as file:
        file.write(text)
    return artifact


def observe(line, names):
    try:
        try:
            code = compile(line, "script", "eval")
        except SyntaxError:
            code = compile(line, "script", "exec")
        seen = repr(plain(eval(code, names)))
    except Exception as error:
        seen = f"raises {type(error).__name__}"
    run = names.get("run")
    if run:
        seen = seen.replace(run.id, "ID")
    return re.sub(r"\d{8}_\d{6}(-ID)(-\d+)?", r"TIME\1", seen.replace(str(Path.cwd()), "."))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rank = int(os.environ.get("RANK", 0))
    if "MASTER_ADDR" in os.environ:
        import torch.distributed as dist

        dist.init_process_group("gloo")
    results = []
    for script in json.loads(Path(sys.argv[1]).read_text()):
        names = {**globals(), "copy": copy, "np": np}
        results.append([observe(line, names) for line in script])
        if "MASTER_ADDR" in os.environ:
            dist.barrier()
    Path(f"seen-{rank}.json").write_text(json.dumps(results))
    if "MASTER_ADDR" in os.environ:
        dist.destroy_process_group()
    exec(sys.argv[2])
