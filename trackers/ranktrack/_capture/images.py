"""Any picture that a user may hold, as PNG bytes."""

from __future__ import annotations

import io
import os
from typing import Any

import numpy as np

from ranktrack._model.records import TrackerError


def to_png(image: Any, key: str) -> bytes:
    from PIL import Image

    png = io.BytesIO()
    try:
        if hasattr(image, "savefig"):
            image.savefig(png, format="png")
        elif isinstance(image, str | os.PathLike):
            with Image.open(image) as opened:
                return to_png(opened, key)
        else:
            _picture(image).save(png, format="png")
    except (OSError, ValueError, TypeError) as error:
        raise TrackerError(
            f"the image {key!r} cannot be used: {error}. Pass a tensor or array of shape HW, CHW or HWC, "
            "a PIL image, a matplotlib figure or the path of a picture"
        ) from error
    return png.getvalue()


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
    array = np.asarray(image)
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
        raise ValueError(f"it has shape {np.shape(image)} and type {array.dtype}")
    top = 255 if array.dtype.kind in "iu" else 1
    values = np.nan_to_num(array.astype(np.float64), posinf=top, neginf=0)
    low, high = values.min(), values.max()
    if low < 0 or high > top * 1.001:
        values, top = values - low, (high - low) or 1
    return np.rint(values / top * 255).clip(0, 255).astype(np.uint8)
