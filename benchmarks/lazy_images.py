"""Measure one round and the audit, on more made-up images than 4 GB could hold.

run, audit   200,000 files of 96 × 96 in class folders, under that command.
clothing1m   A million links to those files, in Clothing1M's layout, read at 40 × 40.

The network is tiny, as the memory of a real one does not depend on the number of images. The files
are written once, and kept in runs/made-up-images.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from benchmarks.harness import FEDSIFT, ROOT, Table, add_only, argument_parser, time_command

CLASSES = 14
SIDE = 96
FILES = 200_000
LINKS = 1_000_000
LINKED_SIDE = 40

IMAGES = ROOT / "runs/made-up-images/images"
CLOTHING1M = ROOT / "runs/made-up-images/clothing1m"

# Each case's title, its command, and the number of its images' pixels.
CASES = {
    "run": ("`fedsift run`, 200,000 files", ["run", f"data.path={IMAGES}"], FILES * SIDE**2),
    "audit": (
        "`fedsift audit` of those, with sift",
        ["audit", str(IMAGES), "strategy.name=sift"],
        FILES * SIDE**2,
    ),
    "clothing1m": (
        "`data.name=clothing1m`, a million files",
        [
            "run",
            "data.name=clothing1m",
            f"data.path={CLOTHING1M}",
            f"data.image-size={LINKED_SIDE}",
        ],
        LINKS * LINKED_SIDE**2,
    ),
}


def tiny(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Return a linear model of the images at 4 × 4."""
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.BatchNorm1d(48), nn.Linear(48, outputs)
    )


def _image_path(number: int) -> Path:
    return IMAGES / f"class-{number % CLASSES}" / f"{number}.jpg"


def write_images() -> None:
    """Write the files, unless they exist. Each is its class's noisy 4 × 4 pattern, enlarged."""
    if _image_path(FILES - 1).exists():
        return
    rng = np.random.default_rng(0)
    patterns = rng.uniform(60, 190, (CLASSES, 4, 4, 3))
    for number in range(FILES):
        path = _image_path(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.normal(patterns[number % CLASSES], 40).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.NEAREST).save(path)


def write_clothing1m() -> None:
    """Link to the files in Clothing1M's layout, and write its lists of keys and labels."""
    for split, kind, count in (("noisy_train", "noisy", LINKS), ("clean_test", "clean", 10_000)):
        names = [f"images/{n % 10}/{n // 10 % 100:02}/{kind}-{n}.jpg" for n in range(count)]
        for number, name in enumerate(names):
            link = CLOTHING1M / name
            if not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                os.link(_image_path(number % FILES), link)
        (CLOTHING1M / f"{split}_key_list.txt").write_text("\n".join(names))
        lines = (f"{name} {number % FILES % CLASSES}" for number, name in enumerate(names))
        (CLOTHING1M / f"{kind}_label_kv.txt").write_text("\n".join(lines))


def main() -> None:
    """Measure the table `lazy-images`."""
    parser = argument_parser(__doc__)
    add_only(parser, CASES)
    names = parser.parse_args().only
    write_images()
    if "clothing1m" in names:
        write_clothing1m()

    table = Table("lazy-images", ["", "pixels, GB", "peak GB", "seconds"])
    for name in names:
        title, words, pixels = CASES[name]
        with tempfile.TemporaryDirectory() as out:
            model = "model.name=benchmarks.lazy_images:tiny"
            cost = time_command([*FEDSIFT, *words, model, "rounds=1", "--out", out])
        table.add(title, f"{3 * pixels / 1e9:.1f}", f"{cost.peak_gb:.2f}", f"{cost.seconds:.0f}")
