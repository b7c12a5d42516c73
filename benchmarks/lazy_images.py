"""The peak memory of one round and the audit, on more made-up images than 4 GB could hold.

run, audit   200,000 files of 96 × 96 in class folders, under that command
clothing1m   a million links to those files, in Clothing1M's layout, read at 40 × 40

The network is tiny, as the memory of a real one does not depend on the number of images.
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
from harness import print_row, timed
from PIL import Image

import fedsift

CLASSES, SIDE, FILES = 14, 96, 200_000


def tiny(input_shape, outputs):
    from torch import nn

    layers = nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.BatchNorm1d(48), nn.Linear(48, outputs)
    return nn.Sequential(*layers)


def write_images(folder: Path) -> list[Path]:
    """Each is its class's 4 × 4 pattern with noise, enlarged."""
    rng = np.random.default_rng(0)
    patterns = rng.uniform(60, 190, (CLASSES, 4, 4, 3))
    paths = [folder / f"class-{n % CLASSES}" / f"{n}.jpg" for n in range(FILES)]
    for n, path in enumerate(paths if not paths[-1].exists() else ()):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.normal(patterns[n % CLASSES], 40).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).resize((SIDE, SIDE), Image.Resampling.NEAREST).save(path)
    return paths


def write_clothing1m(folder: Path, files: list[Path]) -> None:
    for keys, kind, count in (("noisy_train", "noisy", 10**6), ("clean_test", "clean", 10_000)):
        names = [f"images/{n % 10}/{n // 10 % 100:02}/{kind}-{n}.jpg" for n in range(count)]
        for n, name in enumerate(names if not (folder / names[-1]).exists() else ()):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(files[n % FILES], folder / name)
        (folder / f"{keys}_key_list.txt").write_text("\n".join(names))
        lines = (f"{name} {n % FILES % CLASSES}" for n, name in enumerate(names))
        (folder / f"{kind}_label_kv.txt").write_text("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=["run", "audit", "clothing1m"])
    parser.add_argument("--folder", type=Path, default=Path("runs/made-up-images"))
    given = parser.parse_args()
    images, listed = (given.folder.absolute() / name for name in ("images", "clothing1m"))
    files = write_images(images)
    if "clothing1m" in given.cases:
        write_clothing1m(listed, files)
    del files
    commands = {
        "run": ["run", f"data.path={images}"],
        "audit": ["audit", str(images)],
        "clothing1m": ["run", "data.name=clothing1m", f"data.path={listed}", "data.image-size=40"],
    }
    os.chdir(Path(__file__).parent)  # where the network's module is
    print_row("", "seconds", "peak GB", "accuracy", header=True)
    for case in given.cases:
        with tempfile.TemporaryDirectory() as out:
            words = *commands[case], "model.name=lazy_images:tiny", "rounds=1", "--out", out
            seconds, peak = timed(*words)
            accuracy = fedsift.load(out).result["accuracy"]
        print_row(case, f"{seconds:.0f}", f"{peak:.2f}", f"{accuracy:.3f}")


if __name__ == "__main__":
    main()
