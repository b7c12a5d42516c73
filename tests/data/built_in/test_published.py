"""Made-up files in the layouts in which their authors publish these sets."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fedsift
from fedsift import InputError
from fedsift.data.built_in.catalogue import load_built_in

SWEEPS = Path(__file__).parents[3] / "examples" / "sweeps"


def save(path, label):
    """An image's shade tells its label."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (30, 24), (16 * label,) * 3).save(path)


def clothing1m(root, lists="", images="images/"):
    (root / lists).mkdir(exist_ok=True)
    for keys, kind, count in (("noisy_train", "noisy", 56), ("clean_test", "clean", 14)):
        labels = {f"images/{n % 10}/{n:02}/{kind},{n}.jpg": n % 14 for n in range(count)}
        for name, label in labels.items():
            save(root / name.replace("images/", images), label)
        (root / lists / f"{keys}_key_list.txt").write_text("\n".join(labels) + "\n")
        lines = [f"{name} {label}\r\n" for name, label in reversed(labels.items())]
        (root / lists / f"{kind}_label_kv.txt").write_text("".join(lines) + "images/other.jpg 3\n")


def raf_db(root):
    rows = {f"train_{n + 1:05}": n % 7 for n in range(56)}
    rows |= {f"test_{n + 1:04}": n for n in range(7)}
    for name, label in rows.items():
        save(root / f"basic/Image/aligned/{name}_aligned.jpg", label)
    (root / "basic/EmoLabel").mkdir()
    lines = (f"{name}.jpg {label + 1}\n" for name, label in rows.items())
    (root / "basic/EmoLabel/list_patition_label.txt").write_text("".join(lines))


def affectnet(root):
    for split, count in (("train_set", 56), ("val_set", 8)):
        (root / split / "annotations").mkdir(parents=True)
        for n in range(count):
            save(root / split / f"images/{n}.jpg", n % 8)
            np.save(root / split / f"annotations/{n}_exp.npy", str(n % 8))
            np.save(root / split / f"annotations/{n}_val.npy", "0.5")


def cifar100n(root, zipped=False):
    (root / "cifar-100-python").mkdir()
    for name, count in (("train", 300), ("test", 100)):
        labels = np.arange(count) % 100
        pixels = np.repeat(2 * labels, 3072).reshape(count, -1).astype(np.uint8)
        content = {"fine_labels": labels.tolist(), "data": pixels}
        (root / "cifar-100-python" / name).write_bytes(pickle.dumps(content, 3))
    names = {"fine_label_names": [f"class {n}" for n in range(100)]}
    (root / "cifar-100-python/meta").write_bytes(pickle.dumps(names, 3))
    clean = np.arange(300) % 100
    human = {"noisy_label": np.where(np.arange(300) < 120, (clean + 1) % 100, clean)}
    human |= {"noisy_coarse_label": clean // 5, "clean_label": clean}
    torch.save(human, root / "CIFAR-100_human.pt", _use_new_zipfile_serialization=zipped)


WRITERS = {
    "clothing1m": clothing1m,
    "raf-db": raf_db,
    "affectnet": affectnet,
    "cifar100n": cifar100n,
}


@pytest.mark.parametrize(
    ("name", "layout", "classes"),
    [
        ("clothing1m", (), 14),
        ("clothing1m", ("annotations", ""), 14),
        ("raf-db", (), 7),
        ("affectnet", (), 8),
    ],
)
def test_every_image_has_its_label(tmp_path, name, layout, classes):
    WRITERS[name](tmp_path, *layout)
    loaded = load_built_in(name, str(tmp_path), False, 8)
    assert (len(loaded.classes), loaded.train[0].shape) == (classes, (56, 3, 8, 8))
    for images, labels in (loaded.train, loaded.test):
        assert (np.asarray(images).mean((1, 2, 3)) / 16).round().tolist() == labels.tolist()
    next(tmp_path.rglob("*.jpg")).unlink()
    with pytest.raises(InputError, match="1 images are missing"):
        load_built_in(name, str(tmp_path), False)


@pytest.mark.parametrize("zipped", [False, True])
def test_cifar100n_trains_on_peoples_labels_and_knows_the_true_ones(tmp_path, zipped):
    cifar100n(tmp_path, zipped)
    loaded = load_built_in("cifar100n", str(tmp_path), False)
    assert loaded.truth.tolist() == (np.arange(300) % 100).tolist()
    assert (loaded.train[1] != loaded.truth).tolist() == [True] * 120 + [False] * 180


@pytest.mark.parametrize("name", WRITERS)
def test_its_sweep_is_ready_and_a_run_claims_only_the_truth_that_it_has(tmp_path, run, name):
    with pytest.raises(InputError, match="Get it from its authors"):
        run(f"data.name={name}", f"data.path={tmp_path}")
    WRITERS[name](tmp_path)
    small = {
        "data.path": tmp_path,
        "sites.count": 2,
        "model.name": "cnn",
        "model.pretrained": False,
    }
    if name != "cifar100n":
        small["data.image-size"] = 16
    cells = fedsift.sweep(SWEEPS / f"{name}.toml", small, out=tmp_path / "sweep", dry_run=True)
    assert cells["method"].nunique() > 1
    result = run(small, f"data.name={name}", "strategy.name=fedavg", rounds=1)
    wrong = {"clothing1m": None, "cifar100n": 0.4}.get(name, 0)
    assert result.get("labels", {}).get("wrong_before") == wrong
