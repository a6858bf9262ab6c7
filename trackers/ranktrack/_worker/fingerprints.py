"""Boils a number, tensor, array or module down to a few bytes, on the device that holds it.

Each piece of a tensor gives the sum of its elements' bits, each times an odd weight that depends on its
place. Integers wrap around alike on every device and in any order of addition, so the sum is exact. The host
then hashes the sums.
"""

from __future__ import annotations

import hashlib
import math
import numbers
import reprlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ranktrack._model.claims import PART_BYTES, Fingerprint, Position
from ranktrack._model.records import TrackerError
from ranktrack._worker import device, events
from ranktrack._worker.checks import is_dtensor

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


def begin(
    key: str, position: Position, parts: Parts, *, with_names: bool
) -> Callable[[], Fingerprint | None]:
    """Queues the work. The result gives None until a GPU has done it, holds no tensor and makes no CUDA call.

    Raises `Capturing` while a graph is captured.
    """
    if any(getattr(part, "is_cuda", False) for part in parts.values()) and events.is_capturing():
        raise device.Capturing
    single = parts.get("")
    if single is not None and _is_one_number(single):
        read_number = _begin_number(single)
        return lambda: None if (text := read_number()) is None else Fingerprint(key, position, text)

    kinds = [f"{_dtype_name(part)} {list(part.shape)}" for part in parts.values()]
    names = tuple(parts) if with_names and single is None else ()
    value = kinds[0] if single is not None else f"{len(parts):,} parameters"
    is_module, sums = single is None, _sums(list(parts.values()))
    counts, read = [len(its) for its in sums], _reader([one for its in sums for one in its])

    def finish() -> Fingerprint | None:
        if (arrived := read()) is None:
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
        flat, width = real.resolve_neg().reshape(-1), real.element_size()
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
