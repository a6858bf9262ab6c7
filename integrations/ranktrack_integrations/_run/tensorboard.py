"""Takes what a `SummaryWriter` is given, after the writer has written it to its own files."""

from __future__ import annotations

import io
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from operator import methodcaller
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from PIL import Image

from ranktrack import Histogram
from ranktrack_integrations._run.patching import wrap
from ranktrack_integrations._run.reports import report, reporting
from ranktrack_integrations._run.tracking import tracking

_wandb_keys: set[str] = set()
_folder_of: dict[str, str] = {}  # by tag: the first writer's to use it
_held: list[tuple[str, Any, Any]] = []
_call = threading.local()


def install(module: ModuleType) -> None:
    """The methods that we know get the exact values. The rest are read from the events that they write."""
    for name, take in _EXACT.items():
        wrap(module.SummaryWriter, name, _taking(take))
    for name in ("add_graph", "add_onnx_graph", "add_embedding"):
        wrap(module.SummaryWriter, name, _taking(_only_in_files(name)))
    wrap(module.FileWriter, "add_summary", _add_summary)


def note_wandb_keys(*keys: Iterable[str]) -> None:
    """The writers keep clear of these, since W&B's steps are not TensorBoard's."""
    _wandb_keys.update(*keys)


def forget_writers() -> None:
    """For a new run."""
    _folder_of.clear()
    _wandb_keys.clear()


def _taking(take: Callable[..., None]) -> Callable[..., Any]:
    def method(original: Callable[..., Any], writer: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(_call, "is_taken", False):
            return original(writer, *args, **kwargs)
        _call.is_taken = True
        try:
            result = original(writer, *args, **kwargs)
        finally:
            _call.is_taken = False
        if _is_tracked():
            with reporting(f"a call of SummaryWriter.{original.__name__}"):
                take(getattr(writer, "log_dir", None) or writer.logdir, *args, **kwargs)
        return result

    return method


def _is_tracked() -> bool:
    if tracking.launch.parent and not tracking.tracker:
        report("what a helper process gives to a SummaryWriter is only in the writer's own files")
        return False
    return True


def _writers_key(folder: str, tag: str) -> str:
    """TensorBoard tells two writers' curves apart by their folders."""
    if _folder_of.setdefault(tag, folder) != folder:
        return f"{Path(folder).name}/{tag}"
    return tag


def _apart_from_wandb(key: str) -> str:
    return f"tensorboard/{key}" if key in _wandb_keys else tracking.prefixed("tensorboard", key)


def _key(folder: str, tag: str) -> str:
    return _apart_from_wandb(_writers_key(folder, tag))


def _scalar(folder: str, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
    step, is_new = _step(global_step), tag not in _folder_of
    if _held and (step is None or step != _held[0][2]):
        _release()
    key, tracker = _writers_key(folder, tag), tracking.use()
    if tracking.labels and not tracking.ending and (is_new or _held):  # W&B may be about to get this key
        tracking.set_holder("tensorboard", _release)
        _held.append((key, float(scalar_value), step))
    else:
        tracker.log_metrics({_apart_from_wandb(key): scalar_value}, step)


def _release() -> None:
    while _held:
        key, value, step = _held.pop(0)
        with reporting(f"the scalar {key!r}"):
            tracking.use().log_metrics({_apart_from_wandb(key): value}, step)


def _scalars(
    folder: str,
    main_tag: str,
    tag_scalar_dict: Mapping[str, Any],
    global_step: Any = None,
    *_: Any,
    **__: Any,
) -> None:
    for tag, value in tag_scalar_dict.items():
        _scalar(folder, f"{main_tag}/{tag}", value, global_step)


def _histogram(folder: str, tag: str, values: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
    tracking.use().log_histogram(_key(folder, tag), values, _step(global_step))


def _text(folder: str, tag: str, text_string: str, global_step: Any = None, *_: Any, **__: Any) -> None:
    """A text that has a step is a row, since it must not supersede the one before."""
    if global_step is None:
        tracking.when_used(methodcaller("log_text", _key(folder, tag), text_string, any_rank=True))
    else:
        rows = [{"text": text_string}]
        tracking.when_used(methodcaller("log_table", _key(folder, tag), rows, _step(global_step)))


def _hparams(folder: str, hparam_dict: Any, metric_dict: Any, *_: Any, **__: Any) -> None:
    tracking.when_used(methodcaller("log_params", dict(hparam_dict), any_rank=True))
    tracking.when_used(methodcaller("annotate", summary=dict(metric_dict)))


def _only_in_files(name: str) -> Callable[..., None]:
    return lambda *_, **__: report(f"what SummaryWriter.{name} writes is only in the writer's own files")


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
    if not getattr(_call, "is_taken", False) and _is_tracked():
        for value in summary.value:
            with reporting(f"the summary {value.tag!r}"):
                _take_event(writer.get_logdir(), value, _step(global_step))


def _take_event(folder: str, value: Any, step: int | None) -> None:
    match value.WhichOneof("value"):
        case "simple_value":
            _scalar(folder, value.tag, value.simple_value, step)
        case "image" if value.image.encoded_image_string.startswith(b"GIF"):
            _log_media(_key(folder, value.tag), value.image.encoded_image_string, ".gif", step)
        case "image":
            picture = Image.open(io.BytesIO(value.image.encoded_image_string))
            tracking.use().log_image(_key(folder, value.tag), picture, step, any_rank=True)
        case "audio":
            _log_media(_key(folder, value.tag), value.audio.encoded_audio_string, ".wav", step)
        case "histo":
            _histogram(folder, value.tag, _counted(value.histo), step)
        case _ if value.metadata.plugin_data.plugin_name == "hparams":
            _take_hparams(value.metadata.plugin_data.content)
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


def _take_hparams(content: bytes) -> None:
    """Lightning's logger writes them so."""
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    found = HParamsPluginData.FromString(content).session_start_info.hparams
    params = {name: getattr(value, value.WhichOneof("kind") or "null_value") for name, value in found.items()}
    if params:
        tracking.when_used(methodcaller("log_params", params, any_rank=True))
