"""Converts any picture that a user may hold to PNG bytes. Pillow is imported only when one is logged."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ranktrack._model.records import TrackerError

_CHANNEL_COUNTS = 1, 3, 4  # These are grey, RGB and RGBA.
_PNG_MODES = "1", "L", "LA", "P", "RGB", "RGBA"
_MODES_WITH_ALPHA = {"La": "LA", "PA": "RGBA", "RGBa": "RGBA"}
_ROUNDING_TOLERANCE = 1.001  # A pixel that rounding has put just above white must not rescale the picture.


def batch_of(images: Any) -> list[Any]:
    """Return the pictures of a list or of a batch with four dimensions, or else the one picture.

    A nested list of numbers is one picture.
    """
    if isinstance(images, list | tuple):
        first: Any = images[0] if images else None
        has_one_dimension = hasattr(first, "shape") and len(first.shape) < 2
        is_row_of_pixels = isinstance(first, list | tuple | int | float) or has_one_dimension
        return [images] if is_row_of_pixels else list(images)
    return list(images) if len(getattr(images, "shape", ())) == 4 else [images]


def checked_tensor(tensor: Any, key: str) -> Any:
    """Raise unless `to_png` will take `tensor`, and return it. It reads no value, so it waits for no GPU."""
    with _as_tracker_error(key):
        dtype = np.complex64 if tensor.is_complex() else np.float32
        _channels_last(np.broadcast_to(dtype(0), tuple(tensor.shape)), is_tensor=True)
    return tensor


def to_png(image: Any, key: str) -> bytes:
    """Encode a tensor, an array, a PIL image, a matplotlib figure or the picture at a path."""
    from PIL import Image

    png = io.BytesIO()
    with _as_tracker_error(key):
        if hasattr(image, "savefig"):
            image.savefig(png, format="png")
        elif isinstance(image, str | os.PathLike):
            with Image.open(image) as opened:
                _to_pil(opened).save(png, format="png")
        else:
            _to_pil(image).save(png, format="png")
    return png.getvalue()


@contextlib.contextmanager
def _as_tracker_error(key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError) as error:
        raise TrackerError(
            f"the image {key!r} cannot be used: {error}. Pass a tensor or array of shape HW, CHW or HWC, "
            "a PIL image, a matplotlib figure or the path of a picture; or a list or a batch of them"
        ) from error


def _to_pil(image: Any) -> Any:
    """Return a PIL image in a mode that PNG has."""
    from PIL import Image

    # The modes I and F hold numbers of any range, which PIL's own conversion would clip to 0 to 255.
    if not isinstance(image, Image.Image) or image.mode[0] in "IF":
        return Image.fromarray(_pixels(image))
    if image.mode in _PNG_MODES:
        return image
    return image.convert(_MODES_WITH_ALPHA.get(image.mode, "RGB"))


def _pixels(image: Any) -> Any:
    """Return an array of bytes, as HW or HWC.

    Floats from 0 to 1 and integers from 0 to 255 keep their brightness. Any other range is stretched to fit.
    """
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = image.detach().cpu()
        if image.is_floating_point():
            image = image.float()
    array = _channels_last(np.asarray(image), is_tensor=is_tensor)
    white = 255 if array.dtype.kind in "iu" else 1
    values = np.nan_to_num(array.astype(np.float64), posinf=white, neginf=0)
    low = values.min()
    high = values.max()
    if low < 0 or high > white * _ROUNDING_TOLERANCE:
        values = values - low
        white = (high - low) or 1
    return np.rint(values / white * 255).clip(0, 255).astype(np.uint8)


def _channels_last(array: Any, *, is_tensor: bool) -> Any:
    """Return `array` as HW or HWC. In doubt, a tensor is taken to be CHW, and an array to be HWC."""
    shape = array.shape
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3:
        may_be_chw = array.shape[0] in _CHANNEL_COUNTS
        may_be_hwc = array.shape[2] in _CHANNEL_COUNTS
        if may_be_chw and (is_tensor or not may_be_hwc):
            array = array.transpose(1, 2, 0)
        if array.shape[2] == 1:
            array = array[..., 0]
    has_picture_shape = array.size and array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))
    if array.dtype.kind not in "biuf" or not has_picture_shape:
        raise ValueError(f"it has shape {shape} and type {array.dtype}")
    return array
