"""Decides how the script's children are launched.

A child that `subprocess` starts as a rank, as Lightning, torchrun and DeepSpeed do, gets `-m ranktrack run`
put into its command. Any other program is left alone. The children of `multiprocessing` all get the hooks,
from `launcher`, and log through their parent until they turn out to be ranks or start a run of their own.
"""

from __future__ import annotations

import dataclasses
import inspect
import json
import os
import shutil
import site
import sys
import sysconfig
from collections.abc import Callable, Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from ranktrack_integrations._run import parent
from ranktrack_integrations._run.patching import reporting
from ranktrack_integrations._run.tracking import Launch, tracking

_LAUNCH_VARIABLE = "_RANKTRACK_LAUNCH"
_LAUNCHER_MODULES = "deepspeed.launcher.launch", "torch.distributed.run", "torch.distributed.launch"


def inherited_launch() -> Launch | None:
    """Returns the launch that a parent's `popen` has passed to this process, if it has passed one."""
    text = os.environ.pop(_LAUNCH_VARIABLE, None)
    return Launch(**json.loads(text)) if text else None


def launch_for_child() -> Launch:
    """Returns the launch for a child of this process, and starts to listen for that child's calls."""
    address = None
    with reporting("what child processes log"):
        address = parent.own_address()
    is_helper = tracking.launch.is_helper or tracking.has_group or tracking.is_made_by_script
    return dataclasses.replace(tracking.launch, rank=None, parent=address, is_helper=is_helper)


def runs_users_code(process: BaseProcess) -> bool:
    """Whether the child runs the user's code, unlike a data loader's, a pool's or an inference server's.

    It reads the private `Process._target`.
    """
    target = getattr(process, "_target", None) or type(process)
    module = getattr(getattr(target, "func", target), "__module__", "")
    if module == "torch.multiprocessing.spawn":
        return True
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return not (process.daemon or any(map(file.is_relative_to, libraries)))


def popen(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Wraps `Popen.__init__`, and launches the command too if it starts a rank or a launcher of ranks."""
    call = inspect.signature(init).bind(*args, **kwargs)
    command = call.arguments["args"]
    env = call.arguments.get("env")
    if env is None:
        env = os.environ
    index = _program_index(command) if _starts_ranks(command, env) else None
    if index:
        launch = launch_for_child()
        if not launch.is_helper:
            call.arguments["args"] = [*command[:index], "-m", "ranktrack", "run", *command[index:]]
            call.arguments["env"] = {**env, _LAUNCH_VARIABLE: json.dumps(dataclasses.asdict(launch))}
    init(*call.args, **call.kwargs)


def _starts_ranks(command: Any, env: Mapping[Any, Any]) -> bool:
    """Whether the command is a rank, or a launcher, whose module is among `python -u -m MODULE`."""
    if not isinstance(command, list | tuple):
        return False
    return _has_own_rank(env) or any(word in _LAUNCHER_MODULES for word in command[:4])


def _has_own_rank(env: Mapping[Any, Any]) -> bool:
    """Whether the child's variables give it a rank that this process does not have."""
    return any(env.get(name) not in (None, os.environ.get(name)) for name in ("RANK", "LOCAL_RANK"))


def _program_index(command: list[Any] | tuple[Any, ...]) -> int | None:
    """Returns the index of the script or of `-m`, if the command runs a program in this Python.

    It returns None for `-c`, for stdin, and for a command that already uses ranktrack.
    """
    found = shutil.which(str(command[0])) if command else None
    if not found or Path(found).parent != Path(sys.executable).parent or "python" not in Path(found).name:
        return None
    index = 1
    while index < len(command):  # This skips the interpreter's own options.
        word = str(command[index])
        if word == "-m" or not word.startswith("-"):
            break
        if word == "-" or word.startswith(("-c", "-m")):
            return None
        index += 2 if word in ("-X", "-W") else 1
    is_ours = [*map(str, command[index : index + 2])] == ["-m", "ranktrack"]
    return index if index < len(command) and not is_ours else None
