"""Inputs that similar tools have misread, from the files to what is written back."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.io import savemat

import fedsift
from fedsift import InputError
from fedsift.config.parse import parse
from fedsift.data.images.decoding import resized_pixels
from fedsift.data.images.folders import list_images
from fedsift.data.readers.frames import as_frame
from fedsift.sim.simulation import simulate

NAMES = ["cat", "dog", "eel"]


def corrected(result, site):
    path = Path(result["out"], "sites", site, "corrected.csv")
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def features(**keys):
    settings = {f"data.{key}": str(value) for key, value in keys.items()}
    simulation = simulate(parse(settings | {"sites.count": 2, "data.test-fraction": 0}))
    return np.concatenate([site.features for site in simulation.sites.values()])


def test_labels_go_out_as_they_came_in_and_decisions_find_them(audit, flipped, tmp_path):
    table, _ = flipped
    codes = {"cat": "250.00", "dog": "NA", "eel": "401.9"}
    table.assign(label=table["label"].map(codes)).to_csv(path := tmp_path / "a.csv", index=False)
    keys = {"label": "label", "site": "site", "data": {"missing": "[]"}}
    result = audit(path, **keys)
    assert set(result["classes"]) == {*codes.values()}
    assert set(corrected(result, "c")["label"]) == {*codes.values()}
    rows = pd.read_csv(own := Path(result["out"], "sites/c/audit.csv"), dtype=str, na_filter=False)
    rows.assign(decision=["NA", "250", *[""] * 118]).to_csv(own, index=False)  # as Excel saves it
    second = audit(path, f"data.decisions={own}", **keys)
    again = fedsift.load(second["out"]).audits()
    assert corrected(second, "c")["label"][int(rows["row"][1]) - 240] == "250.00"
    assert sorted(again.query("decision != ''")["given"]) == ["250.00", "NA"]


def test_a_site_keeps_its_own_spelling_and_its_header(audit, blobs, tmp_path):
    for seed, (name, words) in enumerate({"a": "no yes", "b": "no yes", "c": "0 1"}.items()):
        rows = blobs(words.split() * 40, seed)
        rows.loc[0, "label"] = ""
        rows.rename(columns={"x5": "x4"}).to_csv(tmp_path / f"{name}.csv", index=False)
    result = audit(tmp_path, label="label")
    assert result["classes"] == ["no", "yes"]
    assert corrected(result, "c")["label"][0] == "0"
    assert Path(result["out"], "sites/c/corrected.csv").read_text().startswith("x0,x1,x2,x3,x4,x4,")
    assert corrected(result, "a")["label"][0] == "no"


def test_yes_and_1_are_one_category_and_north_is_one_site(audit, blobs):
    table = blobs(NAMES * 40).assign(smokes=["yes", "no"] * 30 + ["1", "0"] * 30)
    table["clinic"] = ["North"] * 40 + ["north"] * 20 + ["South"] * 60
    result = audit(table, label="label", site="clinic")
    assert [site["name"] for site in result["sites"]] == ["North", "South"]
    assert "These sites are read as others: 'north' as 'North'." in result["notes"]
    new = [table[:9].assign(smokes=word) for word in ("yes", "1", "no")]
    yes, one, no = map(fedsift.load(result["out"]).predict, new)
    assert yes.equals(one)
    assert not yes.equals(no)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv", "npz", "sites.npz", "npy"])
def test_vectors_are_features_however_they_are_stored(audit, blobs, tmp_path, kind):
    table, path, label = blobs(NAMES * 40), tmp_path / f"rows.{kind}", "label"
    matrix, labels = table.iloc[:, :6].to_numpy(), table["label"].to_numpy(str)
    rows = pd.DataFrame({"embedding": matrix.tolist(), "label": labels})
    if kind == "jsonl":
        rows.to_json(path, orient="records", lines=True)
    elif kind in ("parquet", "csv"):
        getattr(rows, f"to_{kind}")(path, index=False)
    elif kind == "npy":
        np.save(path, matrix)
        np.save(label := tmp_path / "labels.npy", labels)
    else:
        np.savez(path, X=matrix, y=labels)
        if kind == "sites.npz":
            np.savez(tmp_path / "more.npz", X=matrix + 0.1, y=labels)
        label = None
    result = audit(tmp_path / "*.npz" if kind == "sites.npz" else path, label=label, rounds=10)
    assert result["accuracy"] > 0.9
    for new in (path, matrix):
        assert (fedsift.load(result["out"]).predict(new)["predicted"] == labels).mean() > 0.9


def test_a_vector_of_another_length_is_refused_with_its_row(audit):
    vectors = [[0.5, n] for n in range(30)] + [[0.5]]
    with pytest.raises(InputError, match="row 30: 'v' has 1 numbers, not 2"):
        audit(pd.DataFrame({"v": vectors, "label": list("ab" * 15 + "a")}), label="label")


def test_a_matrix_is_scaled_as_a_table_is_unless_its_columns_share_a_scale(tmp_path, run):
    rng, labels = np.random.default_rng(0), np.arange(120) % 3
    alike = (rng.normal(size=(120, 4)) + 3 * np.eye(3, 4)[labels]) * [1, 2, 3, 4]
    wide = alike * [1e-3, 1, 1, 1e3]
    for name, matrix in {"alike": alike, "wide": wide}.items():
        savemat(tmp_path / f"{name}.mat", {"X": matrix, "Y": labels})
        np.savez(tmp_path / f"{name}.npz", X=matrix, y=labels)
    pd.DataFrame(wide).assign(y=labels).to_csv(tmp_path / "wide.csv", index=False)
    as_table = features(path=tmp_path / "wide.csv", label="y")
    for kind in ("mat", "npz"):
        np.testing.assert_allclose(features(path=tmp_path / f"wide.{kind}"), as_table, atol=1e-4)
        ratios = features(path=tmp_path / f"alike.{kind}").std(0) / alike.std(0)
        np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)
    assert features(path=tmp_path / "wide.mat", scale="common").std(0)[3] > 1000
    out = run({"data.path": tmp_path / "wide.mat", "strategy.name": "fedavg"}, "sites.count=2")[
        "out"
    ]
    predicted = fedsift.load(out).predict(tmp_path / "wide.mat")["predicted"]
    assert (predicted == labels.astype(str)).mean() > 0.9


@pytest.mark.parametrize(("kind", "levels"), [(np.uint16, (800, 3200)), (np.float32, (-3, -1))])
def test_deep_images_share_one_scale(tmp_path, kind, levels):
    for number in range(20):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        image = np.full((8, 8), levels[number % 2], kind)
        Image.fromarray(image).save(folder / f"{number}.tif")
    expected = [50, 200] if kind is np.uint16 else [64, 192]
    assert np.unique(features(path=tmp_path)).tolist() == expected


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


def test_label_studios_images_are_found_or_the_run_is_refused(audit, stripes):
    files = sorted(stripes.glob("*/*.png"))
    paths = [f"/data/{file.relative_to(stripes.parent).as_posix()}" for file in files]
    rows = pd.DataFrame({"image": paths, "choice": [file.parent.name for file in files]})
    rows.assign(lead_time=np.arange(60) % 7 / 3).to_csv(
        path := stripes.parent / "e.csv", index=False
    )
    assert features(path=path, label="choice").ndim == 4
    stripes.rename(stripes.with_name("elsewhere"))
    with pytest.raises(InputError, match="'image' names were not found"):
        audit(path, label="choice")


def test_a_dataset_dict_keeps_its_splits_and_its_names(audit, blobs):
    from datasets import ClassLabel, Dataset, DatasetDict

    def split(labels):
        return Dataset.from_pandas(blobs(labels)).cast_column("label", ClassLabel(names=NAMES))

    sizes = {"train": [0, 1, 2] * 40, "validation": [0, 1, 2] * 5, "test": [-1] * 6}
    result = audit(DatasetDict({name: split(own) for name, own in sizes.items()}), label="label")
    assert result["classes"] == NAMES
    assert (sum(site["rows"] for site in result["sites"]), np.sum(result["confusion"])) == (120, 15)
    assert "These splits were not used: test." in result["notes"]
