"""Tells rank 0 what this rank has that should be equal on all ranks: versions, params and fingerprints.

`VersionReporter` and `ConsistencyReporter` make the reports, and `_diagnosis/rules/` compares them.

The functions after them fingerprint a number, tensor, array or module, on the device that holds it.
Each piece of a tensor gives the sum of its elements' bits, each times an odd weight that depends on its
index. Integers wrap around alike on every device and in any order of addition, so the sum is exact. The host
then hashes the sums.
"""

from __future__ import annotations

import hashlib
import json
import math
import numbers
import os
import reprlib
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from ranktrack._capture import provenance
from ranktrack._model import launchers
from ranktrack._model.evidence import PART_BYTES, CallId, Fingerprint, ParamChange, ParamValues, Versions
from ranktrack._model.messages import Message
from ranktrack._model.params import MAX_VALUES
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import MASK
from ranktrack._model.sources import tag_of
from ranktrack._model.text import checked_key
from ranktrack._runtime import timeouts
from ranktrack._runtime.threads import wait_until
from ranktrack._runtime.warnings import Warnings
from ranktrack._transport.placement import Placement
from ranktrack._worker import device
from ranktrack._worker.checks import checked_step, is_dtensor
from ranktrack._worker.compiling import never_traced
from ranktrack._worker.device import GraphIsCapturing
from ranktrack._worker.phases import is_capturing

_PendingReport = Callable[[], Sequence[Message] | None]
"""The worker's thread calls this until it gives the messages, which may first need a GPU."""
_Parts = dict[str, Any]
"""This has a module's parameters by name, or one value under the name ""."""

_MOST_KEYS = 10_000
"""This bounds the memory of a script that puts the step into the key of `check_same`."""
_PARAM_END_LENGTH = 50
"""Of a long param, this many characters of each end are sent, with a checksum of the whole."""
PIECE = 1 << 21
"""This many elements of a tensor are worked on at once. Each needs at most about 50 bytes meanwhile."""
_EXACT_IN_FLOAT64 = (1 << 53) - 1
"""Sums are cut to these bits, since they come back from the GPU as float64."""
_MULTIPLIERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
"""These odd numbers scramble an element's index into its weight."""
_MARKS_OF_SHARDS = "_fsdp_flattened", "_is_flat_param", "ds_id", "tensor_model_parallel"


class VersionReporter:
    """Owns the versions that this rank has yet to report. The first report waits for the commit.

    Only one rank of each node adds the commit, which needs git. The worker's thread calls `take`.
    """

    def __init__(self, cwd: Path, warn: Warnings) -> None:
        self._unsent = provenance.own_version()
        self._git = provenance.GitQuery(cwd, warn, with_status=False) if _may_lead_node(os.environ) else None
        self._deadline = time.monotonic() + timeouts.WORKER_GIT_COMMIT

    def take(self, new_versions: Mapping[str, str], *, is_last: bool) -> list[Versions]:
        """Adds the versions that have become known, and returns the report that is due, if one is."""
        self._unsent |= new_versions
        if self._git:
            if is_last:
                wait_until(lambda: not (self._git and self._git.is_running), timeouts.SHUTDOWN_GIT)
            elif self._git.is_running and time.monotonic() < self._deadline:
                return []
            self._unsent |= self._git.take()
        values = self._unsent
        self._unsent = {}
        return [Versions(values)] if values else []


class ConsistencyReporter:
    """Owns this rank's last call of each `check_same` key, and its last value of each param.

    The user's threads call it. The reports are finished on the worker's thread.
    """

    def __init__(self, placement: Placement, warn: Warnings) -> None:
        self._placement = placement
        self._warn = warn
        self.after_training: Callable[[], None] = lambda: None
        """A tracker that ends well calls this on the user's thread, for the replicas' last fingerprints."""
        self._send_later: Callable[[_PendingReport], None] | None = None
        self._last_calls: dict[str, CallId] = {}
        self._params: dict[str, tuple[str, int]] = {}
        """This has each param's text, and how often it has changed. Only the worker's thread touches it."""

    def attach(self, send_later: Callable[[_PendingReport], None]) -> None:
        """Begins to send reports. Until then, as in disabled mode, only the arguments are checked."""
        self._send_later = send_later

    @property
    def is_attached(self) -> bool:
        return self._send_later is not None

    def detach(self) -> None:
        self._send_later = None

    @never_traced
    def check_same(self, key: str, value: Any, step: int) -> None:
        """Reports the value's fingerprint. A bad argument is an error, and any other trouble a warning."""
        key = checked_key(key, "check_same key")
        step = checked_step(step, repr(key))
        parts, left_out = comparable_parts(key, value)
        send = self._sender()
        if not send:
            return
        if left_out or not parts:
            self._warn(_why_left_out(key, left_out, len(parts)), f"check_same parts {key!r}")
        call_id = self._next_call(key, step) if parts else None
        if call_id is None:
            return
        try:
            finish = begin_fingerprint(key, call_id, parts, with_names=not self._placement.rank)
        except GraphIsCapturing:
            why = "a CUDA graph is being captured: call it between replays"
            self._warn(f"check_same skipped {key!r}, since {why}", "check_same capture")
            return
        except (RuntimeError, TypeError, KeyError) as error:  # The tensor may be sparse, or memory short.
            why = f"{type(error).__name__}: {str(error).partition('.')[0][:200]}"
            cure = "it needs dense tensors, and some free memory on their device"
            self._warn(f"check_same skipped {key!r} ({why}): {cure}", f"check_same failed {key!r}")
            return
        called_at = time.time()

        def report() -> list[Fingerprint] | None:
            fingerprint = finish()
            return [replace(fingerprint, time=called_at)] if fingerprint else None

        send(report)

    def add_replica(self, blank: Fingerprint, parameters: _Parts) -> None:
        """Fills in and reports a cheaper fingerprint of a DDP module: the plain sum of each parameter's bits.

        It misses a change of order, which no drift is, and needs one kernel for each parameter and no memory.
        """
        send = self._sender()
        is_on_gpu = any(parameter.is_cuda for parameter in parameters.values())
        if not (send and parameters) or (is_on_gpu and is_capturing()):
            return
        read = _begin_reading([_plain_sum(parameter) for parameter in parameters.values()])
        called_at = time.time()

        def report() -> list[Fingerprint] | None:
            sums = read()
            if sums is None:
                return None
            parts = b"".join(_hash(b"%d" % one)[:PART_BYTES] for one in sums)
            digest = _hash(np.array(sums, float).tobytes())
            return [replace(blank, digest=digest, parts=parts, time=called_at)]

        send(report)

    def add_params(self, values: Mapping[str, Any]) -> None:
        """Reports the params that have changed. They must be flat, and their secrets masked."""
        send = self._sender()
        if values and send:
            send(lambda: self._report_params(values))

    def _sender(self) -> Callable[[_PendingReport], None] | None:
        """Returns how to send a report, or None if there is nobody to compare with."""
        return None if self._placement.world_size == 1 else self._send_later

    def _next_call(self, key: str, step: int) -> CallId | None:
        """Returns the id of a new call, or None if there are too many keys."""
        lap = 0
        repeats = 0
        if key in self._last_calls:
            lap, last_step, last_repeats = self._last_calls[key]
            if step < last_step:
                lap += 1
            elif step == last_step:
                repeats = last_repeats + 1
        elif len(self._last_calls) >= _MOST_KEYS:
            self._warn(
                f"over {_MOST_KEYS} check_same keys: {key!r} and further ones are skipped", "same keys"
            )
            return None
        call_id = lap, step, repeats
        self._last_calls[key] = call_id
        return call_id

    def _report_params(self, values: Mapping[str, Any]) -> list[ParamValues]:
        changed: dict[ParamChange, str] = {}
        for key, value in values.items():
            name = tag_of(key)
            text = _param_text(value)
            old_text, change_count = self._params.get(name, (None, -1))
            if text != old_text and (old_text or len(self._params) < MAX_VALUES):
                self._params[name] = text, change_count + 1
                changed[name, change_count + 1] = text
        return [ParamValues.of(changed)] if changed else []


def _may_lead_node(environ: Mapping[str, str]) -> bool:
    """Returns whether this process's local rank is 0, or unknown."""
    launcher = next(launchers.present(environ), None)
    variable = (launcher and launcher.local_rank) or "LOCAL_RANK"
    return not environ.get(variable, "").strip("0 ").isdecimal()


def _param_text(value: Any) -> str:
    """Returns one short line that is equal for equal values, such as 1 and 1.0."""
    if isinstance(value, float) and value.is_integer() and abs(value) <= _EXACT_IN_FLOAT64:
        value = int(value)
    text = json.dumps(value, ensure_ascii=False)
    if MASK in text:
        return MASK
    if len(text) <= 2 * _PARAM_END_LENGTH:
        return text
    return f"{text[:_PARAM_END_LENGTH]}...{zlib.crc32(text.encode()):08x}...{text[-_PARAM_END_LENGTH:]}"


def _why_left_out(key: str, left_out: list[str], compared: int) -> str:
    if not left_out:
        return f"check_same cannot compare {key!r}, which has no parameters: pass its buffers one by one"
    why = "sharded over the ranks, or not yet initialised"
    if compared:
        return (
            f"check_same leaves out {len(left_out)} parameters of {key!r}, as {left_out[0]!r}: they are {why}"
        )
    return f"check_same cannot compare {key!r}, which is {why}: pass something that each rank holds whole"


# The remaining functions make fingerprints.


def comparable_parts(key: str, value: Any) -> tuple[_Parts, list[str]]:
    """Returns the parts of a value to compare, and the names of those that this rank holds only in part."""
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    if is_array or isinstance(value, numbers.Real | np.bool_):
        return {"": value}, []
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor | torch.nn.Module):
        raise TrackerError(
            f"check_same got the {type(value).__name__} {reprlib.repr(value)} for {key!r}: "
            "pass a real number, a tensor, an array of numbers or a module"
        )
    tensors = {"": value} if isinstance(value, torch.Tensor) else dict(value.named_parameters())
    parts = {}
    left_out = []
    for name, tensor in tensors.items():
        replica = _full_replica(tensor)
        if replica is None:
            left_out.append(name)
        else:
            parts[name] = replica
    return parts, left_out


def is_marked_as_shard(tensor: Any) -> bool:
    """Returns whether FullyShardedDataParallel, DeepSpeed's ZeRO-3 or Megatron has privately marked it."""
    marks = vars(tensor)
    return any(marks.get(name, False) is not False for name in _MARKS_OF_SHARDS)


def _full_replica(tensor: Any) -> Any:
    """Returns a plain tensor with all of the values, or None if this rank does not have them."""
    import torch

    if is_marked_as_shard(tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    if is_dtensor(tensor):
        is_replicated = all(placement.is_replicate() for placement in tensor.placements)
        return tensor.detach().to_local() if is_replicated else None
    return tensor.detach()


def begin_fingerprint(
    key: str, call_id: CallId, parts: _Parts, *, with_names: bool
) -> Callable[[], Fingerprint | None]:
    """Queues the work, and returns a function that gives the fingerprint, or None until a GPU has done it.

    That function holds no tensor and makes no CUDA call. This one raises `GraphIsCapturing` during a capture.
    """
    if any(getattr(part, "is_cuda", False) for part in parts.values()) and is_capturing():
        raise GraphIsCapturing
    is_module = "" not in parts
    if not is_module and _is_one_number(parts[""]):
        return _begin_number(key, call_id, parts[""])

    kinds = [f"{_dtype_name(part)} {list(part.shape)}" for part in parts.values()]
    description = f"{len(parts):,} parameters" if is_module else kinds[0]
    names = tuple(parts) if with_names and is_module else ()
    sums_by_part = _weighted_sums(list(parts.values()))
    counts = [len(sums) for sums in sums_by_part]
    read = _begin_reading([one for sums in sums_by_part for one in sums])

    def finish() -> Fingerprint | None:
        arrived = read()
        if arrived is None:
            return None
        sums = iter(arrived)
        digests = [
            _hash(f"{kind} {[int(next(sums)) for _ in range(count)]}".encode())
            for kind, count in zip(kinds, counts, strict=True)
        ]
        of_parts = b"".join(digest[:PART_BYTES] for digest in digests) if is_module else b""
        return Fingerprint(key, call_id, description, _hash(b"".join(digests)), of_parts, names)

    return finish


def _begin_number(key: str, call_id: CallId, value: Any) -> Callable[[], Fingerprint | None]:
    """Begins the fingerprint of one number, which is its text, so that a finding can show it."""
    if not device.is_device_tensor(value):
        number = value.item() if hasattr(value, "item") else value
        fingerprint = Fingerprint(key, call_id, _number_text(number))
        return lambda: fingerprint
    is_float = value.is_floating_point()
    if is_float:
        read = _begin_reading([value.double()])
    else:  # An integer comes in two halves, since one float64 would round it.
        integer = value.long()
        read = _begin_reading([integer >> 32, integer & 0xFFFFFFFF])

    def finish() -> Fingerprint | None:
        arrived = read()
        if arrived is None:
            return None
        number = arrived[0] if is_float else (int(arrived[0]) << 32) + int(arrived[1])
        return Fingerprint(key, call_id, _number_text(number))

    return finish


def _begin_reading(scalars: list[Any]) -> Callable[[], list[float] | None]:
    """Starts to copy one-element tensors to the host. The result gives their numbers once they are there."""
    row = [scalar if device.is_device_tensor(scalar) else scalar.item() for scalar in scalars]
    if not any(map(device.is_device_tensor, row)):
        return lambda: row
    snapshot = device.Snapshot(row)
    return lambda: snapshot.numbers if snapshot.read() else None


def _weighted_sums(parts: list[Any]) -> list[list[Any]]:
    """Returns for each part the sums of its pieces, as one-element tensors on its device."""
    import torch

    largest_piece = min(PIECE, max(math.prod(part.shape) for part in parts))
    weights_by_device: dict[Any, Any] = {}

    def sums_of(piece: Any) -> list[Any]:
        if isinstance(piece, np.ndarray):  # It is copied, since torch takes no read-only or reversed array.
            piece = torch.from_numpy(np.array(piece, piece.dtype.newbyteorder("="), order="C"))
        if piece.device not in weights_by_device:
            weights_by_device[piece.device] = _weights(largest_piece, piece.device)
        weights = weights_by_device[piece.device][: piece.numel()]
        return [(bits * weights).sum() & _EXACT_IN_FLOAT64 for bits in _bits(piece)]

    return [[one for piece in _pieces(part) for one in sums_of(piece)] for part in parts]


def _plain_sum(tensor: Any) -> Any:
    """Returns the sum of the elements' bits. It wraps around at their width, since widening would copy."""
    bits = _as_integers(tensor.detach())
    return bits.sum(dtype=bits.dtype)


def _as_integers(tensor: Any) -> Any:
    import torch

    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def _pieces(part: Any) -> Iterator[Any]:
    """Gives views that depend on the shape alone, so that the layout in memory makes no difference."""
    size = math.prod(part.shape)
    if size <= PIECE:
        yield part
        return
    rows_per_piece = PIECE // (size // len(part))
    if rows_per_piece:
        for start in range(0, len(part), rows_per_piece):
            yield part[start : start + rows_per_piece]
    else:
        for row in part:
            yield from _pieces(row)


def _bits(piece: Any) -> Iterator[Any]:
    """Gives the elements' bits as integers, at most 32 at a time, so that none is cut off the sum."""
    for real in (piece.real, piece.imag) if piece.is_complex() else (piece,):
        flat = real.resolve_neg().reshape(-1)
        width = real.element_size()
        bits = _as_integers(flat)
        if flat.is_floating_point():
            bits = bits.masked_fill(flat.isnan(), -1)  # NaNs come with many patterns of bits.
        yield from (bits.int(), (bits >> 32).int()) if width == 8 else (bits,)


def _weights(size: int, on_device: Any) -> Any:
    """Returns pseudo-random odd weights that are the same on every rank, without any random generator."""
    import torch

    weights = torch.arange(1, size + 1, dtype=torch.int64, device=on_device)
    for multiplier in _MULTIPLIERS:
        weights *= multiplier
        weights ^= weights >> 31
    return weights.bitwise_or_(1)


def _is_one_number(value: Any) -> bool:
    if not hasattr(value, "shape"):
        return True
    return math.prod(value.shape) == 1 and "complex" not in _dtype_name(value)


def _number_text(number: Any) -> str:
    """Returns a text that is equal for equal numbers of any type, and for all NaNs."""
    if isinstance(number, numbers.Integral) or (float(number).is_integer() and abs(number) < 2**64):
        return str(int(number))
    return repr(float(number))


def _dtype_name(part: Any) -> str:
    return str(part.dtype.name if isinstance(part, np.ndarray) else part.dtype).removeprefix("torch.")


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()
