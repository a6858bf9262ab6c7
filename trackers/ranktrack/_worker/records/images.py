"""Any picture that a user may hold, as PNG bytes."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ranktrack._model.records import TrackerError


def batch_of(images: Any) -> list[Any]:
    """The pictures of a list or of a batch with four dimensions. Nested lists of numbers are one picture."""
    if isinstance(images, list | tuple):
        first = images[0] if images else None
        is_row = isinstance(first, list | tuple | int | float) or len(getattr(first, "shape", "HW")) < 2
        return [images] if is_row else list(images)
    return list(images) if len(getattr(images, "shape", ())) == 4 else [images]


def checked_tensor(tensor: Any, key: str) -> Any:
    """A tensor that `to_png` will take. Its values are not read."""
    with _explaining(key):
        kind = np.complex64 if tensor.is_complex() else np.float32
        _channels_last(np.broadcast_to(kind(0), tuple(tensor.shape)), is_tensor=True)
    return tensor


def to_png(image: Any, key: str) -> bytes:
    from PIL import Image

    png = io.BytesIO()
    with _explaining(key):
        if hasattr(image, "savefig"):
            image.savefig(png, format="png")
        elif isinstance(image, str | os.PathLike):
            with Image.open(image) as opened:
                _picture(opened).save(png, format="png")
        else:
            _picture(image).save(png, format="png")
    return png.getvalue()


@contextlib.contextmanager
def _explaining(key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError) as error:
        raise TrackerError(
            f"the image {key!r} cannot be used: {error}. Pass a tensor or array of shape HW, CHW or HWC, "
            "a PIL image, a matplotlib figure or the path of a picture; or a list or a batch of them"
        ) from error


def _picture(image: Any) -> Any:
    """A PIL image in a mode that PNG has."""
    from PIL import Image

    # The modes I and F hold numbers of any range, which PIL's own conversion would clip to 0 to 255.
    if not isinstance(image, Image.Image) or image.mode[0] in "IF":
        return Image.fromarray(_pixels(image))
    if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        return image
    return image.convert({"La": "LA", "PA": "RGBA", "RGBa": "RGBA"}.get(image.mode, "RGB"))


def _pixels(image: Any) -> Any:
    """Floats within 0 to 1 and integers within 0 to 255 are kept; any other range is stretched to fit."""
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    array = _channels_last(np.asarray(image), is_tensor=is_tensor)
    top = 255 if array.dtype.kind in "iu" else 1
    values = np.nan_to_num(array.astype(np.float64), posinf=top, neginf=0)
    low = values.min()
    high = values.max()
    if low < 0 or high > top * 1.001:
        values = values - low
        top = (high - low) or 1
    return np.rint(values / top * 255).clip(0, 255).astype(np.uint8)


def _channels_last(array: Any, *, is_tensor: bool) -> Any:
    shape = array.shape
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    if array.ndim == 3:
        first, last = (array.shape[axis] in (1, 3, 4) for axis in (0, 2))
        array = array.transpose(1, 2, 0) if first and (is_tensor or not last) else array
        array = array[..., 0] if array.shape[2] == 1 else array
    if (
        array.dtype.kind not in "biuf"
        or not array.size
        or array.ndim < 2
        or array.shape[2:] not in ((), (3,), (4,))
    ):
        raise ValueError(f"it has shape {shape} and type {array.dtype}")
    return array
