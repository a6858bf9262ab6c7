"""Takes what a `SummaryWriter` is given, after the writer has written it to its own files."""

from __future__ import annotations

import io
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from operator import methodcaller
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ranktrack import Histogram
from ranktrack_integrations._run.patching import wrap
from ranktrack_integrations._run.reports import report, reporting
from ranktrack_integrations._run.tracking import tracking

_folder_of: dict[str, Path] = {}  # by tag: the first writer's to use it
_call = threading.local()
_is_beside_wandb = False


def install(module: ModuleType) -> None:
    """The methods that we know get the exact values. The rest are read from the events that they write."""
    for name, take in _EXACT.items():
        wrap(module.SummaryWriter, name, _taking(take))
    for name in ("add_graph", "add_onnx_graph", "add_embedding"):
        wrap(module.SummaryWriter, name, _only_in_files)
    wrap(module.FileWriter, "add_summary", _add_summary)
    wrap(module.FileWriter, "__init__", _note_folder)
    wrap(module.SummaryWriter, "__init__", _note_folder)


def begin_wandb_run(*, syncs_tensorboard: bool) -> None:
    global _is_beside_wandb
    _is_beside_wandb = not syncs_tensorboard
    _folder_of.clear()


def _note_folder(init: Callable[..., None], writer: Any, *args: Any, **kwargs: Any) -> None:
    """Now, since the script may change its directory."""
    init(writer, *args, **kwargs)
    with reporting("a SummaryWriter"):
        folder = writer.get_logdir() if hasattr(writer, "event_writer") else vars(writer).get("log_dir")
        writer.ranktrack_folder = Path(folder or writer.logdir).absolute()


def _taking(take: Callable[..., None]) -> Callable[..., Any]:
    def method(original: Callable[..., Any], writer: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(_call, "is_taken", False):
            return original(writer, *args, **kwargs)
        _call.is_taken = True
        try:
            result = original(writer, *args, **kwargs)
        finally:
            _call.is_taken = False
        with reporting(f"a call of SummaryWriter.{original.__name__}"):
            _take(take, writer.ranktrack_folder, *args, **kwargs)
        return result

    return method


def _take(take: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if tracking.logs_through_parent:
        on_cpu = {name: _on_cpu(value) for name, value in kwargs.items()}
        tracking.ask_parent(_take, take, *map(_on_cpu, args), **on_cpu)
    else:
        take(*args, **kwargs)


def _on_cpu(value: Any) -> Any:
    return value.detach().cpu() if hasattr(value, "is_cuda") else value


def _prefix(folder: Path, tag: str) -> str:
    """TensorBoard tells two writers' curves apart by their folders. And its steps are not W&B's."""
    prefix = "tensorboard/" if _is_beside_wandb else tracking.prefixed("tensorboard", "")
    if (first := _folder_of.setdefault(tag, folder)) == folder:
        return prefix
    return (
        f"{prefix}{'/'.join(folder.relative_to(os.path.commonpath([first, folder])).parts) or folder.name}/"
    )


def _key(folder: Path, tag: str) -> str:
    return _prefix(folder, tag) + tag


def _scalar(folder: Path, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
    tracking.use().log_metrics({_key(folder, tag): scalar_value}, _step(global_step))


def _scalars(
    folder: Path,
    main_tag: str,
    tag_scalar_dict: Mapping[str, Any],
    global_step: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    for tag, value in tag_scalar_dict.items():
        _scalar(folder, f"{main_tag}/{tag}", value, global_step)


def _histogram(folder: Path, tag: str, values: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
    tracking.use().log_histogram(_key(folder, tag), values, _step(global_step))


def _text(folder: Path, tag: str, text_string: str, global_step: Any = None, *_: Any, **__: Any) -> None:
    """A text that has a step is a row, since it must not supersede the one before."""
    if global_step is None:
        tracking.when_used(methodcaller("log_text", _key(folder, tag), text_string, any_rank=True))
    else:
        rows = [{"text": text_string}]
        tracking.when_used(methodcaller("log_table", _key(folder, tag), rows, _step(global_step)))


def _hparams(folder: Path, hparam_dict: Any, metric_dict: Any, *_: Any, **__: Any) -> None:
    prefix = _prefix(folder, "hparams")
    params, summary = ({prefix + key: x for key, x in some.items()} for some in (hparam_dict, metric_dict))
    tracking.when_used(methodcaller("log_params", params, any_rank=True))
    if summary:
        tracking.when_used(methodcaller("annotate", summary=summary))


def _only_in_files(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    report(f"what SummaryWriter.{original.__name__} writes is only in the writer's own files")
    return original(*args, **kwargs)


_EXACT: dict[str, Callable[..., None]] = {
    "add_scalar": _scalar,
    "add_scalars": _scalars,
    "add_histogram": _histogram,
    "add_text": _text,
    "add_hparams": _hparams,
}


def _step(step: Any) -> int | None:
    return None if step is None else int(step)  # as TensorBoard does with a fraction of an epoch


def _add_summary(
    add: Callable[..., None], writer: Any, summary: Any, global_step: Any = None, *args: Any, **kwargs: Any
) -> None:
    add(writer, summary, global_step, *args, **kwargs)
    if not getattr(_call, "is_taken", False):
        for value in summary.value:
            with reporting(f"the summary {value.tag!r}"):
                _take(_take_event, writer.ranktrack_folder, value, _step(global_step))


def _take_event(folder: Path, value: Any, step: int | None) -> None:
    match value.WhichOneof("value"):
        case "simple_value":
            _scalar(folder, value.tag, value.simple_value, step)
        case "image" if value.image.encoded_image_string.startswith(b"GIF"):
            _log_media(_key(folder, value.tag), value.image.encoded_image_string, ".gif", step)
        case "image":
            from PIL import Image  # not at the launch, which every rank and spawned worker pays for

            picture = Image.open(io.BytesIO(value.image.encoded_image_string))
            tracking.use().log_image(_key(folder, value.tag), picture, step, any_rank=True)
        case "audio":
            _log_media(_key(folder, value.tag), value.audio.encoded_audio_string, ".wav", step)
        case "histo":
            _histogram(folder, value.tag, _counted(value.histo), step)
        case _ if value.metadata.plugin_data.plugin_name == "hparams":
            _take_hparams(folder, value.metadata.plugin_data.content)
        case _:
            kind = value.metadata.plugin_data.plugin_name or "tensor"
            report(
                f"TensorBoard's {kind} data, such as {value.tag!r}, is only in the writer's own files", kind
            )


def _log_media(key: str, content: bytes, suffix: str, step: int | None) -> None:
    with tempfile.NamedTemporaryFile(suffix=suffix) as file:
        Path(file.name).write_bytes(content)
        tracking.use().log_media(key, file.name, step, any_rank=True)


def _counted(found: Any) -> Histogram:
    edges = np.clip([found.min, *found.bucket_limit], found.min, found.max)
    counts = tuple(map(int, found.bucket))
    return Histogram(
        count=sum(counts), sum=found.sum, min=found.min, max=found.max, edges=tuple(edges), counts=counts
    )


def _take_hparams(folder: Path, content: bytes) -> None:
    """Lightning's logger writes them so."""
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    found = HParamsPluginData.FromString(content).session_start_info.hparams
    params = {name: getattr(value, value.WhichOneof("kind") or "null_value") for name, value in found.items()}
    if params:
        _hparams(folder, params, {})
