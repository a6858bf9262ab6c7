"""What `check_same` takes for equal."""

import numpy as np
import pytest
import torch

from ranktrack import TrackerError, make_tracker
from ranktrack._worker import consistency
from tests.worker.test_gpu import Gpu

DTYPES = "uint8 int16 int32 int64 float8_e4m3fn bfloat16 float16 float32 float64 complex64 complex128"


def begin(value):
    parts, _ = consistency.comparable_parts("w", value)
    return consistency.begin_fingerprint("w", (0, 0, 0), parts, with_names=False)


def of(value):
    return begin(value)()


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(consistency, "PIECE", 4)


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_bit_counts(name):
    dtype = getattr(torch, name)
    seen = {of(torch.zeros(5, dtype=dtype))}
    for bit in range(5 * 8 * dtype.itemsize):
        raw = torch.zeros(5 * dtype.itemsize, dtype=torch.uint8)
        raw[bit // 8] = 1 << bit % 8
        seen.add(of(raw.view(dtype)))
    assert len(seen) == 1 + 5 * 8 * dtype.itemsize


def test_order_shape_and_type_count():
    values = torch.arange(1.0, 13)
    others = [values, -values, values.view(3, 4), values.view(torch.int32), values.roll(4)]
    for first, second in torch.combinations(torch.arange(12)).tolist():
        swapped = values.clone()
        others.append(swapped)
        swapped[[first, second]] = values[[second, first]]
    assert len(set(map(of, others))) == len(others)


def test_the_layout_in_memory_the_library_and_the_kind_of_nan_do_not():
    values = torch.rand(3, 5, 2)
    array = values.numpy()
    alike = [
        values.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        values.repeat_interleave(2, 2)[..., ::2],
        torch.nn.Parameter(values),
        *(array.astype(">f4"), np.asfortranarray(array), array[::-1].copy()[::-1]),
    ]
    assert set(map(of, alike)) == {of(values)}
    nans = torch.tensor([0x7FC00000, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    assert of(nans) == of(nans.flip(0)) != of(torch.full((3,), torch.inf))
    waves = torch.rand(3, dtype=torch.complex64)
    assert of(waves.conj()) == of(waves.numpy().conj()) != of(waves)
    assert of(torch.empty(0, 3)) != of(torch.empty(0))
    assert of(torch.tensor([True, False])) == of(np.array([True, False])) != of(np.array([False, True]))
    assert of(np.float32(0.5)) == of(0.5) == of(torch.tensor([[0.5]])) == of(np.array(0.5))


def test_a_gpu_gives_the_same_once_it_gets_there(monkeypatch):
    values = [torch.nn.Linear(5, 1), torch.rand(9), torch.tensor(-(2**60) - 1), torch.tensor([0.1]).half()]
    expected = list(map(of, values))
    gpu = Gpu(monkeypatch.setattr)
    begun = list(map(begin, values))
    values[1].zero_()
    assert [finish() for finish in begun] == [None] * 4
    gpu.stream.run()
    assert [finish() for finish in begun] == expected


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("w", {"a": 1}, 0), "the dict .* pass a real number, a tensor"),
        (("w", np.array(["a"]), 0), "an array of numbers"),
        (("", 1, 0), "non-empty string"),
        (("w", 1, 0.5), "whole number"),
    ],
)
def test_mistakes_are_named_in_disabled_mode_too(arguments, complaint):
    with pytest.raises(TrackerError, match=complaint):
        make_tracker(mode="disabled").check_same(*arguments)
