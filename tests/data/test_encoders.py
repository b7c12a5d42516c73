import numpy as np
import pandas as pd
import pytest

from fedsift import InputError
from fedsift.data.encoders import fit_encoder
from fedsift.data.site_data import allocate
from fedsift.data.tables import Table


def table(**columns):
    cells = pd.DataFrame(columns)
    return Table("t", cells, np.full(len(cells), "t.csv"), np.arange(len(cells)))


def test_numbers_are_scaled_and_categories_spread_out():
    notes = []
    training = table(
        size=["1", "3"] * 9 + ["", "oops"],
        colour=["red", "Blue"] * 9 + ["blue", "rare"],
        id=[f"row-{n}" for n in range(20)],
        constant=["7"] * 20,
    )
    encoder = fit_encoder(training, list(training.cells), notes)

    features = encoder.encode(table(colour=["ｂlue", "green"], size=["３", "?"]))

    assert features.tolist() == [[1, 0, 1, 0], [0, 1, 0, 0]]
    assert "'oops' in t.csv, row 19" in notes[0]
    assert notes[1].endswith("id, constant.")


def test_images_of_mixed_sizes_and_modes_get_one_shape(png):
    colour = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    grey, deep = np.full((9, 9), 50, np.uint8), np.full((4, 6), 50 * 256, np.uint16)
    images = table(image=[png(colour), png(grey), png(deep)], other=[1, 2, 3])

    features = fit_encoder(images, ["other", "image"], []).encode(images)

    np.testing.assert_array_equal(features[0], colour.transpose(2, 0, 1))
    np.testing.assert_array_equal(features[1:], np.full((2, 3, 4, 6), 50))


@pytest.mark.parametrize("damage", [lambda _: None, lambda _: b"text", lambda good: good[:60]])
def test_an_unreadable_image_is_named(png, damage):
    good = png(np.random.default_rng(0).integers(256, size=(8, 8), dtype=np.uint8))
    images = table(image=[good, damage(good)])
    with pytest.raises(InputError, match=r"t\.csv, row 1"):
        fit_encoder(images, ["image"], []).encode(images)


def test_features_past_the_limit_are_refused():
    with pytest.raises(InputError, match=r"data\.limit"):
        allocate(100_000, (3, 224, 224), np.uint8)
