import io

import numpy as np
import pytest
from PIL import Image

from ranktrack._worker.records.images import to_png


def pixels(image):
    return np.asarray(Image.open(io.BytesIO(to_png(image, "key")))).tolist()


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([0, 0.2, 1], "f4", [0, 51, 255]),
        ([-4, -3, 1], "f4", [0, 51, 255]),
        ([0, 7, 200], "i4", [0, 7, 200]),
        ([0, 200, 1000], "i4", [0, 51, 255]),
        ([0, 200, 1000], "<u2", [0, 51, 255]),
        ([0, 200, 1000], ">u2", [0, 51, 255]),
    ],
)
def test_a_pil_image_of_numbers_and_its_file_look_like_their_array(values, kind, expected):
    array = np.array([values], kind)
    Image.fromarray(array).save("picture.tiff")
    assert pixels(Image.fromarray(array)) == pixels("picture.tiff") == pixels(array) == [expected]


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_pil_mode_is_taken_and_keeps_its_transparency(mode):
    stored = Image.open(io.BytesIO(to_png(Image.new(mode, (3, 2)), "key")))
    assert stored.size == (3, 2)
    assert stored.mode.endswith("A") == (mode[-1] in "Aa")
