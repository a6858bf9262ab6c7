"""The tap on the `SummaryWriter` of torch and of tensorboardX.

The library does all that it would under `python`, and the tap reads the events that it has written. So the
run gets what the event files get, at their steps. Only what an event rounds or drops is read from the call
itself: a scalar's 64 bits, a histogram's values, the types of hparams, and the tag as the script spelled it.
The tap hands all of that to the `WriterLog` of the writer's folder.

    add_scalar, add_scalars    a point for each call, under TAG or MAIN/TAG, at the time of the call; a
                               fractional step is rounded down, and without one each tag counts from 0
    add_histogram(_raw)        one histogram of all the values for a tag and step
    images, video, audio       images and media
    add_text                   a row of a table if it has a step, and otherwise a text
    add_hparams                params, and the metrics as results in the summary
    purge_step                 a rewind of that writer's keys
    graphs, embeddings, other  nothing: they stay in the writer's files, and are reported once

A writer with `write_to_disk=False` writes no events, so the run gets nothing from it.

The tap keeps nothing on the library's objects, so they look, pickle and copy as before.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from ranktrack import Histogram
from ranktrack_integrations._run.patching import report, reporting, wrap
from ranktrack_integrations._run.tracking import tracking
from ranktrack_integrations._run.writer_log import WriterLog, log_of


class WrittenValue(NamedTuple):
    """One value of an event that the library has written."""

    value: Any
    """A `Summary.Value` of either library."""
    step: int | None
    """The step, or None if the script gave none."""


class _WriterCall(threading.local):
    """The state of the thread's present call of a `SummaryWriter`."""

    written: list[WrittenValue] | None = None
    """The values that the call has written so far, or None outside the methods of `_READERS`."""


_call = _WriterCall()
_folders: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def install(module: ModuleType) -> None:
    """Wraps the classes of `module`, which is the library's `writer`."""
    wrap(module.FileWriter, "__init__", _open)
    wrap(module.FileWriter, "add_event", _add_event)
    wrap(module.FileWriter, "close", _close)
    wrap(module.SummaryWriter, "add_embedding", _add_embedding)
    for name in _READERS:
        wrap(module.SummaryWriter, name, functools.partial(_add_and_read, name))


def _open(init: Callable[..., None], file_writer: Any, /, *args: Any, **kwargs: Any) -> None:
    init(file_writer, *args, **kwargs)
    with reporting("a SummaryWriter"):
        _folder_of(file_writer)  # The script may change its directory later.


def _close(close: Callable[..., None], file_writer: Any, /, *args: Any, **kwargs: Any) -> None:
    close(file_writer, *args, **kwargs)
    if _call.written is None:  # `add_hparams` closes a writer of its own, which may have the same folder.
        with reporting("what a SummaryWriter logged last"):
            _log_of(file_writer).release()


def _add_embedding(add: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    add(*args, **kwargs)
    report("what SummaryWriter.add_embedding writes is only in the writer's own files")


def _folder_of(file_writer: Any) -> str:
    """Returns the writer's folder, as an absolute path or a URL."""
    if file_writer not in _folders:
        folder = str(file_writer.get_logdir())
        _folders[file_writer] = folder if "://" in folder else str(Path(folder).resolve())
    return _folders[file_writer]


def _log_of(file_writer: Any) -> WriterLog:
    return log_of(_folder_of(file_writer))


def _add_event(
    add: Callable[..., None], file_writer: Any, /, event: Any, step: Any = None, *args: Any, **kwargs: Any
) -> None:
    """Wraps `FileWriter.add_event`, through which every event passes."""
    add(file_writer, event, step, *args, **kwargs)
    with reporting("an event of a SummaryWriter"):
        match event.WhichOneof("what"):
            case "summary":
                has_step = step is not None or event.step or _default_step(file_writer) is not None
                written = [
                    WrittenValue(value, event.step if has_step else None) for value in event.summary.value
                ]
                if _call.written is None:
                    _read_events(_log_of(file_writer), written)
                else:
                    _call.written += written
            case "session_log" if event.session_log.status == event.session_log.START:
                _log_of(file_writer).purge(event.step)
            case "graph_def":
                report("a graph that is given to a SummaryWriter is only in the writer's own files")


def _default_step(file_writer: Any) -> Any:
    """Returns the step of tensorboardX's `use_metadata`, from a private attribute.

    It is needed because an event cannot tell step 0 from no step.
    """
    return getattr(file_writer, "_default_metadata", {}).get("global_step")


def _read_events(log: WriterLog, written: Sequence[WrittenValue]) -> None:
    for value, step in written:
        with reporting(f"the summary {value.tag!r}"):
            _read_event(log, value, step)


def _read_event(log: WriterLog, value: Any, step: int | None) -> None:
    """Logs one value of an event, according to its type."""
    plugin = value.metadata.plugin_data.plugin_name
    match value.WhichOneof("value"):
        case "simple_value":
            log.scalar(value.tag, value.simple_value, step)
        case "tensor" if plugin == "scalars":
            log.scalar(value.tag, _scalar_in(value), step)
        case "tensor" if plugin == "text":
            for text in value.tensor.string_val:
                log.text(value.tag.removesuffix("/text_summary"), text.decode(errors="replace"), step)
        case "histo":
            log.histogram(value.tag, _as_histogram(value.histo), step)
        case "image" if value.image.encoded_image_string.startswith(b"GIF"):
            log.media(value.tag, value.image.encoded_image_string, ".gif", step)
        case "image":
            log.image(value.tag, value.image.encoded_image_string, step)
        case "audio":
            log.media(value.tag, value.audio.encoded_audio_string, ".wav", step)
        case _ if plugin == "hparams":
            _read_hparams_event(log, value)
        case _:
            kind = plugin or "tensor"
            report(
                f"TensorBoard's {kind} data, such as {value.tag!r}, is only in the writer's own files", kind
            )


def _scalar_in(value: Any) -> float:
    if not value.HasField("tensor"):
        return float(value.simple_value)
    return float((value.tensor.double_val or value.tensor.float_val)[0])


def _as_histogram(histo: Any) -> Histogram:
    """Converts the bins of a `HistogramProto`. Its outer edges may lie far beyond the values."""
    edges = tuple(min(max(edge, histo.min), histo.max) for edge in [histo.min, *histo.bucket_limit])
    counts = tuple(map(int, histo.bucket))
    return Histogram(
        count=sum(counts), sum=histo.sum, min=histo.min, max=histo.max, edges=edges, counts=counts
    )


def _read_hparams_event(log: WriterLog, value: Any) -> None:
    """Reads an hparams event that did not come from `add_hparams`.

    Lightning's logger writes these events itself, and gives their metrics to `add_scalar`.
    """
    if type(value).DESCRIPTOR.file.package == "tensorboardX":
        from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
    else:
        from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    data = HParamsPluginData.FromString(value.metadata.plugin_data.content)
    if data.HasField("experiment"):
        log.declare([metric.name.tag for metric in data.experiment.metric_infos])
    elif data.session_start_info.hparams:
        params = data.session_start_info.hparams
        log.params(
            {name: getattr(one, one.WhichOneof("kind") or "null_value") for name, one in params.items()}
        )


def _add_and_read(name: str, add: Callable[..., Any], writer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the method `name` of `_READERS`: collects the values that it writes, and gives them to its
    reader.

    What the method has written counts even if it then raises.
    """
    outer = _call.written
    written: list[WrittenValue] = []
    _call.written = written
    try:
        return add(writer, *args, **kwargs)
    finally:
        _call.written = outer
        if outer and _is_of_hparams(outer):
            outer += written
        elif written and hasattr(writer.file_writer, "event_writer"):  # `write_to_disk=False` has none.
            with reporting(f"a call of SummaryWriter.{name}"):
                _READERS[name](_log_of(writer.file_writer), written, *args, **kwargs)


def _is_of_hparams(written: Sequence[WrittenValue]) -> bool:
    """Whether these values were written by `add_hparams`, which goes on to call `add_scalar`.

    Any other nested call comes from a signal handler, and is logged by itself.
    """
    return bool(written[0].value.metadata.plugin_data.plugin_name == "hparams")


# Each reader gets what its method has written, and then that method's arguments, by the libraries' names.


def _read_scalar(
    log: WriterLog, written: Sequence[WrittenValue], /, tag: str, scalar_value: Any, *_: Any, **__: Any
) -> None:
    log.scalar(tag, _exact(scalar_value, written[0]), written[0].step)


def _read_scalars(
    log: WriterLog,
    written: Sequence[WrittenValue],
    /,
    main_tag: str,
    tag_scalar_dict: Mapping[str, Any],
    *_: Any,
    **__: Any,
) -> None:
    for (tag, given), one in zip(tag_scalar_dict.items(), written, strict=False):
        log.scalar(f"{main_tag}/{tag}", _exact(given, one), one.step)


def _read_histogram(
    log: WriterLog, written: Sequence[WrittenValue], /, tag: str, values: Any, *_: Any, **__: Any
) -> None:
    value, step = written[0]
    # A child sends only the writer's bins, since the values may be large, on a GPU, or about to change.
    log.histogram(tag, _as_histogram(value.histo) if tracking.logs_through_parent else values, step)


def _read_hparams(
    log: WriterLog,
    written: Sequence[WrittenValue],
    /,
    hparam_dict: Mapping[str, Any],
    metric_dict: Mapping[str, Any],
    *_: Any,
    **__: Any,
) -> None:
    scalars = [one for one in written if one.value.HasField("simple_value")]
    results = {
        tag: _exact(given, one) for (tag, given), one in zip(metric_dict.items(), scalars, strict=False)
    }
    log.trial(hparam_dict, results)


def _exact(given: Any, written: WrittenValue) -> float:
    """Returns the number that the script gave, since an event has only 32 bits of it.

    The event's value stands in for the rare forms that only the library can read.
    """
    try:
        return float(given.item() if hasattr(given, "item") else given)
    except (TypeError, ValueError, RuntimeError):
        return _scalar_in(written.value)


_READERS: dict[str, Callable[..., None]] = {
    "add_scalar": _read_scalar,
    "add_scalars": _read_scalars,
    "add_histogram": _read_histogram,
    "add_hparams": _read_hparams,
}
