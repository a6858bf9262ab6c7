"""Tells rank 0 what this rank has that should be equal on all ranks."""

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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace

from ranktrack._capture import provenance
from ranktrack._model import launchers
from ranktrack._model.evidence import PART_BYTES, CallId, Fingerprint, ParamChange, ParamValues, Versions
from ranktrack._model.params import MAX_VALUES
from ranktrack._model.records import TrackerError
from ranktrack._model.secrets import MASK
from ranktrack._model.sources import tag_of
from ranktrack._model.text import checked_key
from ranktrack._runtime.threads import start_thread
from ranktrack._runtime.warnings import Warnings
from ranktrack._worker import device, phases
from ranktrack._worker.checks import checked_step, is_dtensor
from ranktrack._worker.compiling import never_traced
from ranktrack._worker.device import GraphIsCapturing
from ranktrack._worker.pending import Later

MAX_KEYS = 10_000
_GIT_TIME = 10.0
_HALF_A_VALUE = 50  # of a longer param, this many characters of each end travel


class Place(Protocol):
    rank: int | None
    world_size: int | None


class ConsistencyReporter:
    """Owns where this rank is with each key and each param. The user's threads call it."""

    def __init__(self, place: Place, warn: Warnings) -> None:
        self._place = place
        self._warn = warn
        self._send_later: Callable[[Later], None] | None = None
        self._positions: dict[str, CallId] = {}
        self._params: dict[str, tuple[str, int]] = {}  # only the worker's thread touches it

    def attach(self, send_later: Callable[[Later], None]) -> None:
        """From now on claims are sent. Until then, as in disabled mode, they are only checked."""
        self._send_later = send_later
        send = self._sender()
        if send:
            send(self._begin_versions())

    def detach(self) -> None:
        self._send_later = None

    @never_traced
    def check_same(self, key: str, value: Any, step: int) -> None:
        key = checked_key(key, "check_same key")
        step = checked_step(step, repr(key))
        parts, left_out = comparable_parts(key, value)
        send = self._sender()
        if not send:
            return
        if left_out or not parts:
            self._warn(_why_left_out(key, left_out, len(parts)), f"check_same parts {key!r}")
        if not parts or not (position := self._advance(key, step)):
            return
        try:
            finish = begin_fingerprint(key, position, parts, with_names=not self._place.rank)
        except GraphIsCapturing:
            why = "a CUDA graph is being captured: call it between replays"
            self._warn(f"check_same skipped {key!r}, since {why}", "check_same capture")
        except (RuntimeError, TypeError, KeyError) as error:  # a sparse tensor, say, or no memory left
            why = f"{type(error).__name__}: {str(error).partition('.')[0][:200]}"
            cure = "it needs dense tensors, and some free memory on their device"
            self._warn(f"check_same skipped {key!r} ({why}): {cure}", f"check_same failed {key!r}")
        else:
            called = time.time()
            send(lambda: [replace(claim, time=called)] if (claim := finish()) else None)

    def add_params(self, values: Mapping[str, Any]) -> None:
        """Flat and masked."""
        if values and (send := self._sender()):
            send(lambda: [ParamValues.of(changed)] if (changed := self._changed(values)) else [])

    def _sender(self) -> Callable[[Later], None] | None:
        """None if there is nobody to compare with."""
        return None if self._place.world_size == 1 else self._send_later

    def _advance(self, key: str, step: int) -> CallId | None:
        position = 0, step, 0
        before = self._positions.get(key)
        if before:
            lap, last, repeat = before
            position = lap + (step < last), step, repeat + 1 if step == last else 0
        elif len(self._positions) >= MAX_KEYS:
            self._warn(f"over {MAX_KEYS} check_same keys: {key!r} and further ones are skipped", "same keys")
            return None
        self._positions[key] = position
        return position

    def _changed(self, values: Mapping[str, Any]) -> dict[ParamChange, str]:
        changed = {}
        for key, value in values.items():
            name = tag_of(key)
            text, (before, changes) = _param_text(value), self._params.get(name, (None, -1))
            if text != before and (before or len(self._params) < MAX_VALUES):
                self._params[name] = text, changes + 1
                changed[name, changes + 1] = text
        return changed

    def _begin_versions(self) -> Later:
        commit: dict[str, str] = {}
        git = None
        cwd = Path.cwd()
        end = time.monotonic() + _GIT_TIME
        if _may_lead_node(os.environ):
            git = start_thread("commit", lambda: commit.update(provenance.of_commit(cwd)), self._warn)

        def finish() -> list[Versions] | None:
            if git and git.is_alive() and time.monotonic() < end:
                return None
            return [Versions(provenance.versions() | commit)]

        return finish


def _may_lead_node(environ: Mapping[str, str]) -> bool:
    launcher = next(launchers.present(environ), None)
    return not environ.get((launcher and launcher.local_rank) or "LOCAL_RANK", "").strip("0 ").isdecimal()


def _param_text(value: Any) -> str:
    """One short line, equal for equal values."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    text = json.dumps(value, ensure_ascii=False)
    if MASK in text:
        return MASK
    if len(text) <= 2 * _HALF_A_VALUE:
        return text
    return f"{text[:_HALF_A_VALUE]}...{zlib.crc32(text.encode()):08x}...{text[-_HALF_A_VALUE:]}"


def _why_left_out(key: str, left_out: list[str], compared: int) -> str:
    if not left_out:
        return f"check_same cannot compare {key!r}, which has no parameters: pass its buffers one by one"
    why = "sharded over the ranks, or not yet initialised"
    if compared:
        return (
            f"check_same leaves out {len(left_out)} parameters of {key!r}, as {left_out[0]!r}: they are {why}"
        )
    return f"check_same cannot compare {key!r}, which is {why}: pass something that each rank holds whole"


# MERGED from fingerprints: Boils a number, tensor, array or module down to a few bytes, on the device that
# holds it.
# MERGED from fingerprints: Each piece of a tensor gives the sum of its elements' bits, each times an odd
# weight that depends on its
# MERGED from fingerprints: place. Integers wrap around alike on every device and in any order of addition,
# so the sum is exact. The host
# MERGED from fingerprints: then hashes the sums.


PIECE = 1 << 21
"""The elements that are worked on at once. Each needs about 50 bytes at most meanwhile."""
_EXACT = (1 << 53) - 1  # a snapshot's numbers are float64
_MULTIPLIERS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
_MARKS_OF_SHARDS = "_fsdp_flattened", "_is_flat_param", "ds_id", "tensor_model_parallel"

Parts = dict[str, Any]
"""A module's parameters by name, or one value under the name ""."""


def comparable_parts(key: str, value: Any) -> tuple[Parts, list[str]]:
    """Also returns the names of those that are left out, since this rank does not hold all of them."""
    torch = sys.modules.get("torch")
    if isinstance(value, numbers.Real | np.bool_) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    ):
        return {"": value}, []
    if torch is None or not isinstance(value, torch.Tensor | torch.nn.Module):
        raise TrackerError(
            f"check_same got the {type(value).__name__} {reprlib.repr(value)} for {key!r}: "
            "pass a real number, a tensor, an array of numbers or a module"
        )
    tensors = {"": value} if isinstance(value, torch.Tensor) else dict(value.named_parameters())
    parts = {name: whole for name, tensor in tensors.items() if (whole := _whole(tensor)) is not None}
    return parts, [name for name in tensors if name not in parts]


def is_marked_as_shard(tensor: Any) -> bool:
    """By the private marks of FullyShardedDataParallel, DeepSpeed's ZeRO-3 and Megatron."""
    marks = vars(tensor)
    return any(marks.get(name, False) is not False for name in _MARKS_OF_SHARDS)


def _whole(tensor: Any) -> Any:
    import torch

    if is_marked_as_shard(tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    if is_dtensor(tensor):
        is_replicated = all(placement.is_replicate() for placement in tensor.placements)
        return tensor.detach().to_local() if is_replicated else None
    return tensor.detach()


def begin_fingerprint(
    key: str, position: CallId, parts: Parts, *, with_names: bool
) -> Callable[[], Fingerprint | None]:
    """Queues the work. The result gives None until a GPU has done it, holds no tensor and makes no CUDA call.

    Raises `Capturing` while a graph is captured.
    """
    if any(getattr(part, "is_cuda", False) for part in parts.values()) and phases.is_capturing():
        raise device.GraphIsCapturing
    single = parts.get("")
    if single is not None and _is_one_number(single):
        read_number = _begin_number(single)
        return lambda: None if (text := read_number()) is None else Fingerprint(key, position, text)

    kinds = [f"{_dtype_name(part)} {list(part.shape)}" for part in parts.values()]
    names = tuple(parts) if with_names and single is None else ()
    value = kinds[0] if single is not None else f"{len(parts):,} parameters"
    is_module = single is None
    sums = _sums(list(parts.values()))
    counts = [len(its) for its in sums]
    read = _reader([one for its in sums for one in its])

    def finish() -> Fingerprint | None:
        arrived = read()
        if arrived is None:
            return None
        each = iter(arrived)
        digests = [
            _hash(f"{kind} {[int(next(each)) for _ in range(count)]}".encode())
            for kind, count in zip(kinds, counts, strict=True)
        ]
        short = b"".join(digest[:PART_BYTES] for digest in digests) if is_module else b""
        return Fingerprint(key, position, value, _hash(b"".join(digests)), short, names)

    return finish


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=8).digest()


def _dtype_name(part: Any) -> str:
    return str(part.dtype.name if isinstance(part, np.ndarray) else part.dtype).removeprefix("torch.")


def _is_one_number(value: Any) -> bool:
    return not hasattr(value, "shape") or (
        math.prod(value.shape) == 1 and "complex" not in _dtype_name(value)
    )


def _begin_number(value: Any) -> Callable[[], str | None]:
    if not device.is_device_tensor(value):
        text = _number_text(value.item() if hasattr(value, "item") else value)
        return lambda: text
    if value.is_floating_point():
        read = _reader([value.double()])
        return lambda: None if (got := read()) is None else _number_text(got[0])
    whole = value.long()
    read = _reader([whole >> 32, whole & 0xFFFFFFFF])  # one float64 would round it
    return lambda: None if (got := read()) is None else str((int(got[0]) << 32) + int(got[1]))


def _number_text(number: Any) -> str:
    """Equal numbers of any type read alike, and so do all NaNs."""
    if isinstance(number, numbers.Integral) or (float(number).is_integer() and abs(number) < 2**64):
        return str(int(number))
    return repr(float(number))


def _reader(scalars: list[Any]) -> Callable[[], list[float] | None]:
    row = [scalar if device.is_device_tensor(scalar) else scalar.item() for scalar in scalars]
    if not any(map(device.is_device_tensor, row)):
        return lambda: row
    snapshot = device.Snapshot(row)
    return lambda: snapshot.numbers if snapshot.read() else None


def _sums(parts: list[Any]) -> list[list[Any]]:
    """For each part, a one-element tensor for each of its pieces."""
    import torch

    size = min(PIECE, max(math.prod(part.shape) for part in parts))
    weights: dict[Any, Any] = {}

    def weighted_sums(piece: Any) -> list[Any]:
        if isinstance(piece, np.ndarray):  # copied, since torch takes no read-only or reversed array
            piece = torch.from_numpy(np.array(piece, piece.dtype.newbyteorder("="), order="C"))
        if piece.device not in weights:
            weights[piece.device] = _weights(size, piece.device)
        its_weights = weights[piece.device][: piece.numel()]
        return [(words * its_weights).sum() & _EXACT for words in _words(piece)]

    return [[one for piece in _pieces(part) for one in weighted_sums(piece)] for part in parts]


def _pieces(part: Any) -> Iterator[Any]:
    """Views that depend on the shape alone, so that the layout in memory makes no difference."""
    size = math.prod(part.shape)
    if size <= PIECE:
        yield part
    elif rows := PIECE // (size // len(part)):
        yield from (part[start : start + rows] for start in range(0, len(part), rows))
    else:
        for row in part:
            yield from _pieces(row)


def _words(piece: Any) -> Iterator[Any]:
    """The elements' bits, at most 32 at a time, so that none is cut off the sum."""
    import torch

    for real in (piece.real, piece.imag) if piece.is_complex() else (piece,):
        flat = real.resolve_neg().reshape(-1)
        width = real.element_size()
        bits = flat.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[width])
        if flat.is_floating_point():
            bits = bits.masked_fill(flat.isnan(), -1)  # NaNs come with many patterns of bits
        yield from (bits.int(), (bits >> 32).int()) if width == 8 else (bits,)


def _weights(size: int, where: Any) -> Any:
    import torch

    weights = torch.arange(1, size + 1, dtype=torch.int64, device=where)
    for multiplier in _MULTIPLIERS:
        weights *= multiplier
        weights ^= weights >> 31
    return weights.bitwise_or_(1)
