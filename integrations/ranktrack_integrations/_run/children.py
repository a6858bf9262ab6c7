"""Launches the script's children as the script was launched, if they may be ranks."""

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

_VARIABLE = "_RANKTRACK_LAUNCH"
_LAUNCHERS = "deepspeed.launcher.launch", "torch.distributed.run", "torch.distributed.launch"


def inherited_launch() -> Launch | None:
    """What a parent's `popen` has passed to this process, if anything."""
    text = os.environ.pop(_VARIABLE, None)
    return Launch(**json.loads(text)) if text else None


def launch_for_child() -> Launch:
    address = None
    with reporting("what child processes log"):
        address = parent.own_address()
    is_helper = tracking.launch.is_helper or tracking.has_group or tracking.is_made_by_script
    return dataclasses.replace(tracking.launch, rank=None, parent=address, is_helper=is_helper)


def is_worker(process: BaseProcess) -> bool:
    """Whether it runs the user's code, unlike a data loader's, a pool's or an inference server's."""
    target = getattr(process, "_target", None) or type(process)
    module = getattr(getattr(target, "func", target), "__module__", "")
    if module == "torch.multiprocessing.spawn":
        return True
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return not (process.daemon or any(map(file.is_relative_to, libraries)))


def popen(init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Stands for `Popen.__init__`. Lightning, torchrun and DeepSpeed start their ranks by it."""
    call = inspect.signature(init).bind(*args, **kwargs)
    command = call.arguments["args"]
    env = call.arguments.get("env")
    env = os.environ if env is None else env
    is_rank = isinstance(command, list | tuple) and (
        _has_own_rank(env) or any(x in _LAUNCHERS for x in command[:4])
    )
    if is_rank and (at := _program_index(command)):
        launch = launch_for_child()
        if not launch.is_helper:
            call.arguments["args"] = [*command[:at], "-m", "ranktrack", "run", *command[at:]]
            call.arguments["env"] = {**env, _VARIABLE: json.dumps(dataclasses.asdict(launch))}
    init(*call.args, **call.kwargs)


def _has_own_rank(env: Mapping[Any, Any]) -> bool:
    return any(env.get(name) not in (None, os.environ.get(name)) for name in ("RANK", "LOCAL_RANK"))


def _program_index(command: list[Any] | tuple[Any, ...]) -> int | None:
    """Where the script or `-m` stands, if the command runs one in this Python."""
    found = shutil.which(str(command[0])) if command else None
    if not found or Path(found).parent != Path(sys.executable).parent or "python" not in Path(found).name:
        return None
    at = 1
    while at < len(command) and (word := str(command[at])).startswith("-") and word != "-m":
        if word == "-" or word.startswith(("-c", "-m")):
            return None
        at += 2 if word in ("-X", "-W") else 1
    is_ours = [*map(str, command[at : at + 2])] == ["-m", "ranktrack"]
    return at if at < len(command) and not is_ours else None
