"""Decoding images of any mode, and listing folders of them."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedsift import InputError
from fedsift.data.array_types import allocate
from fedsift.data.images.decoding import decode, encode_image, resized_pixels
from fedsift.data.images.folders import list_images
from fedsift.data.readers.frames import as_frame
from tests.simulations import encoded_rows, simulated


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16"])
def test_images_of_any_size_and_mode_get_one_shape(mode):
    image = Image.new("L", (9, 7), 50).convert(mode)
    if mode == "I;16":
        image = Image.fromarray(np.full((7, 9), 50 * 256, np.uint16))
    np.testing.assert_array_equal(
        resized_pixels(encode_image(image, "TIFF"), (3, 4, 6)), np.full((3, 4, 6), 50)
    )


def test_an_image_is_turned_as_its_exif_says():
    upright = np.arange(24, dtype=np.uint8).reshape(4, 6)
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation: turn clockwise
    stored = io.BytesIO()
    Image.fromarray(np.rot90(upright)).save(stored, "PNG", exif=exif)
    assert decode(stored.getvalue(), 224, 0).description == (1, 4, 6, 0, 0)
    np.testing.assert_array_equal(resized_pixels(stored.getvalue(), (1, 4, 6))[0], upright)


@pytest.mark.parametrize("damage", [lambda _: None, lambda _: b"text", lambda good: good[:60]])
def test_a_damaged_image_has_no_shape(png, damage):
    good = png(np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8))
    assert decode(good, 4, 0).description == (1, 4, 4, 0, 0)
    assert decode(damage(good), 4, 0) is None


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_kept_pixels_are_those_of_a_second_decoding(mode):
    colours = np.random.default_rng(0).integers(256, size=(7, 9, 3), dtype=np.uint8)
    stored = encode_image(Image.fromarray(colours).convert(mode), "TIFF")
    kept = decode(stored, 224, 1000).pixels
    np.testing.assert_array_equal(kept, resized_pixels(stored, kept.shape))
    assert decode(stored, 224, 10).pixels is None


@pytest.mark.slow
def test_a_run_decodes_each_small_image_once(run, png, monkeypatch):
    rng = np.random.default_rng(7)
    cells = [png(rng.integers(256, size=(8, 8), dtype=np.uint8)) for _ in range(600)]
    table = pd.DataFrame({"image": cells, "label": ["a", "b"] * 300})
    opened = []

    def counted(source, formats, real=Image.open):
        opened.append(source.getvalue())
        return real(source, formats=formats)

    monkeypatch.setattr(Image, "open", counted)
    run({"data.path": table, "data.label": "label", "rounds": 1})
    assert set(opened) == set(cells)
    assert len(opened) < 1.5 * len(cells)  # a page of suspects shows a few of them


def test_a_folder_is_listed_without_hidden_files_or_loops(tmp_path):
    for name in ("x/cat/1.PNG", "x/cat/._1.png", "x/cat/Thumbs.db", ".git/2.png", "loose.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "x" / "back").symlink_to(tmp_path)
    listed = list_images(tmp_path).to_numpy().tolist()
    assert listed == [["loose.jpg", "", ""], ["x/cat/1.PNG", "cat", "x"]]


@pytest.mark.parametrize(
    ("top", "labels", "sites"),
    [(False, ["cat", "cat", "dog"], ["x", "x", "y"]), (True, ["x", "x", "y"], ["", "", ""])],
)
def test_an_image_below_a_class_folder_is_of_that_class(tmp_path, top, labels, sites):
    for name in ("x/cat/1.png", "x/cat/more/2.png", "y/dog/3.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    listed = list_images(tmp_path, top)
    assert listed["label"].tolist() == labels
    assert listed["site"].tolist() == sites


def test_features_past_the_limit_are_refused():
    with pytest.raises(InputError, match=r"data\.limit"):
        allocate(100_000, (3, 224, 224), np.uint8)


def test_the_image_size_can_be_set(stripes):
    settings = {"data.path": str(stripes), "data.image-size": 11}
    assert simulated(settings).spec.architecture.shape == (3, 11, 11)


@pytest.mark.parametrize(("kind", "levels"), [(np.uint16, (800, 3200)), (np.float32, (-3, -1))])
def test_deep_images_share_one_scale(tmp_path, kind, levels):
    for number in range(20):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        image = np.full((8, 8), levels[number % 2], kind)
        Image.fromarray(image).save(folder / f"{number}.tif")
    expected = [50, 200] if kind is np.uint16 else [64, 192]
    assert np.unique(encoded_rows(path=tmp_path)).tolist() == expected


def test_an_image_from_python_is_turned_as_its_exif_says():
    upright, exif, stored = np.arange(24, dtype=np.uint8).reshape(4, 6), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(stored, "PNG", exif=exif)
    (cell,) = as_frame(pd.DataFrame({"image": [Image.open(stored)]}))["image"]
    np.testing.assert_array_equal(resized_pixels(cell, (1, 4, 6))[0], upright)


def test_a_folder_inside_a_class_is_no_class(tmp_path):
    for name in ("bar/1.png", "bar/2.png", "post/3.png", "post/bar/4.png", "day/bar/5.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path)["label"].tolist() == ["bar", "bar", "bar", "post", "post"]
    assert list_images(tmp_path, top=True)["label"][2] == "day"
