import io

import numpy as np
import pytest
from PIL import Image

from fedsift import InputError
from fedsift.data.images import describe, encoded, list_images, pixels
from fedsift.data.site_data import allocate


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"])
def test_images_of_any_size_and_mode_get_one_shape(mode):
    image = Image.new("L", (9, 7), 50).convert(mode)
    if mode == "I;16":
        image = Image.fromarray(np.full((7, 9), 50 * 256, np.uint16))
    np.testing.assert_array_equal(pixels(encoded(image, "TIFF"), (3, 4, 6)), np.full((3, 4, 6), 50))


def test_an_image_is_turned_as_its_exif_says():
    upright = np.arange(24, dtype=np.uint8).reshape(4, 6)
    exif, stored = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(stored, "PNG", exif=exif)
    assert describe(stored.getvalue(), 224) == (1, 4, 6, 0, 0)
    np.testing.assert_array_equal(pixels(stored.getvalue(), (1, 4, 6))[0], upright)


@pytest.mark.parametrize("damage", [lambda _: None, lambda _: b"text", lambda good: good[:60]])
def test_a_damaged_image_has_no_shape(png, damage):
    good = png(np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8))
    assert (describe(good, 4), describe(damage(good), 4)) == ((1, 4, 4, 0, 0), None)


def test_a_folder_is_listed_without_hidden_files_or_loops(tmp_path):
    for name in ("x/cat/1.PNG", "x/cat/._1.png", "x/cat/Thumbs.db", ".git/2.png", "loose.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "x" / "back").symlink_to(tmp_path)
    listed = list_images(tmp_path).to_numpy().tolist()
    assert listed == [["loose.jpg", "", ""], ["x/cat/1.PNG", "cat", "x"]]


def test_features_past_the_limit_are_refused():
    with pytest.raises(InputError, match=r"data\.limit"):
        allocate(100_000, (3, 224, 224), np.uint8)
