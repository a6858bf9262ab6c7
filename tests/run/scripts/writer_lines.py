"""Runs lines of generated scripts, and writes down all that they can observe.

Its arguments name files of lines. The lines' results go to NAME.seen.json in the working folder.
"""

import contextlib
import io
import json
import os
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

PRELUDE = """
import copy, hashlib, inspect, pathlib, pickle, signal
import matplotlib.figure, numpy as np, tensorboardX, torch, torch.utils.tensorboard
from torch.utils.tensorboard import summary
torch.manual_seed(0)
"""


def meet():
    if dist.is_initialized():
        dist.barrier()


def observe(line, names):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        try:
            exec(compile(f"{line}\n", "<line>", "single"), names)  # As at a prompt, it prints the result.
        except Exception as error:
            frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            print("raised", type(error).__name__, error, frames if sys.version_info >= (3, 11) else "")
    return printed.getvalue()


if "WORLD_SIZE" in os.environ:
    dist.init_process_group("gloo")
for path in map(Path, sys.argv[1:]):
    names = {"meet": meet}
    exec(PRELUDE, names)
    seen = [(line, observe(line, names)) for line in json.loads(path.read_text())]
    Path(f"{path.stem}.seen.json").write_text(json.dumps(seen))
meet()
if dist.is_initialized():
    dist.destroy_process_group()
