"""CLEX (CVPR 2026): faces with 30% wrong labels, against cross-entropy and EAC.

It makes the comparison, the ablation, the sensitivity to five settings, a t-SNE of the features and
histograms of the label's probability. The faces are FER2013's, with FER+'s labels as the truth.
The full size fine-tunes a ResNet-18 on all of them, as the paper does, and needs GPUs. Give it
weights that were trained on faces as model.weights. The small size trains resnet6 from scratch on
640 faces of 24 × 24 pixels. Both sizes repeat the comparison on Fashion-MNIST.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from paper import DataFile, MakeSweep, Paper, Sweep, main
from sklearn.manifold import TSNE
from sklearn.metrics import roc_auc_score

import fedsift

Settings = dict[str, Any]

HOW_TO_GET_FACES = (
    "Join FER2013's images with the votes of github.com/microsoft/FERPlus, and save them as "
    "Parquet files with the columns image (PNG bytes) and ferplus_label (the most voted emotion, "
    "or null)."
)
TRAINING_FILES = [DataFile(f"faces/train-{part}.parquet", HOW_TO_GET_FACES) for part in (0, 1)]
TEST_FILE = DataFile("faces/test.parquet", HOW_TO_GET_FACES)
LABEL = "ferplus_label"
SMALL_TEST_ROWS = 1500
MAX_DRAWN_ROWS = 3000

SOURCE = (
    "the CLEX paper (CVPR 2026) as papernotes.org summarises it, with a ResNet-18 that was "
    "pretrained on faces"
)
PUBLISHED_ON_FERPLUS = {"ce": 79.77, "eac": 85.44, "clex": 87.12}
PUBLISHED_ABLATION = {
    "ce": 81.36,
    "consistency": 84.94,
    "suppression": 84.73,
    "no-exchange": 85.47,
    "clex": 87.35,
}

TRAINERS = ["ce", "eac", "clex"]
NAMES = {
    "ce-defaults": "Cross-entropy, its own schedule",
    "ce": "Cross-entropy",
    "eac": "EAC",
    "clex": "CLEX",
    "consistency": "With consistency",
    "suppression": "With suppression",
    "no-exchange": "With both",
    "sites.pooled=false": "Five sites",
    "sites.pooled=true": "Pooled",
}

# The network and the schedule that CLEX and EAC have by default.
FROM_SCRATCH = {
    "model.name": "resnet6",
    "rounds": 16,
    "trainer.epochs": 3,
    "trainer.batch-size": 64,
    "trainer.learning-rate": 0.2,
}

ABLATIONS = {
    "consistency": {"trainer.suppression": 0},
    "suppression": {"trainer.consistency": 0, "trainer.exchange": 0},
    "no-exchange": {"trainer.exchange": 0},
}


class Axis(NamedTuple):
    """A setting's title, the paper's value for it, and the others to try at each size."""

    title: str
    published: float
    small: list[float]
    full: list[float]


SENSITIVITY = {
    # A label leaves seven other classes, so these shares swap 0, 1, 2, 4, 5 and 7, and 0.5 swaps 3.
    "trainer.exchange": Axis("Share swapped", 0.5, [0.0, 1.0], [0.0, 0.15, 0.3, 0.6, 0.75, 1.0]),
    "trainer.spared": Axis("Classes spared", 1, [0, 3], [0, 2, 3, 4, 5]),
    "trainer.p": Axis("Order $p$ of the norm", 3, [1, 5], [1, 2, 4, 5]),
    "trainer.cross-entropy": Axis(
        r"Cross-entropy $\lambda_1$", 0.4, [0.1, 1.0], [0.1, 0.2, 0.6, 1.0]
    ),
    "trainer.consistency": Axis(r"Consistency $\lambda_2$", 2, [0.5, 8], [0.5, 1, 4, 8]),
}


# The data


def face_files(paper: Paper) -> tuple[Path, Path]:
    """Return the files of training and test faces, which are written on first use.

    Faces without an agreed emotion are left out, and so are test faces that also occur in training.
    """
    folder = paper.out / f"faces-{paper.size}"
    training_path = folder / "train.parquet"
    test_path = folder / "test.parquet"
    if test_path.exists():
        return training_path, test_path

    training = _read_faces(paper, TRAINING_FILES)
    test = _read_faces(paper, [TEST_FILE])
    test = test[~test["image"].isin(training["image"])]
    if paper.size == "small":
        test = test.sample(min(SMALL_TEST_ROWS, len(test)), random_state=0)

    folder.mkdir(parents=True, exist_ok=True)
    training.to_parquet(training_path, index=False)
    unfinished_path = test_path.with_suffix(".part")
    test.to_parquet(unfinished_path, index=False)
    unfinished_path.replace(test_path)
    return training_path, test_path


def _read_faces(paper: Paper, files: list[DataFile]) -> pd.DataFrame:
    """Return the distinct faces that have a label, with each image as the bytes of its file."""
    parts = [pd.read_parquet(paper.file(file), columns=["image", LABEL]) for file in files]
    faces = pd.concat(parts).dropna()
    # Hugging Face's layout wraps the bytes in a record.
    faces["image"] = [cell["bytes"] if isinstance(cell, dict) else cell for cell in faces["image"]]
    return faces.drop_duplicates("image")


def face_data(paper: Paper) -> Settings:
    """Return the settings that read the faces. A dry run checks the files as they came."""
    if paper.dry_run:
        training_path, test_path = paper.file(TRAINING_FILES[0]), paper.file(TEST_FILE)
    else:
        training_path, test_path = map(str, face_files(paper))
    files = {"data.path": training_path, "data.test": test_path, "data.label": LABEL}
    small = {"data.limit": 640, "data.image-size": 24}
    return files | paper.by_size(small=small, full={"data.image-size": 224})


def fashion_data(paper: Paper) -> Settings:
    """Return the settings that read Fashion-MNIST."""
    return paper.built_in("fashion-mnist") | paper.by_size(small={"data.limit": 4000}, full={})


# The sweeps


def sweeps(paper: Paper) -> dict[str, MakeSweep]:
    """Return the comparison and the ablation on faces, Fashion-MNIST, and the sensitivity."""
    return {"fashion": fashion_sweep, "faces": face_sweep, "sensitivity": sensitivity_sweep}


def noisy_sites(data: Settings) -> Settings:
    """Return the settings for five sites of this data, each with 30% wrong labels."""
    sites = {"sites.count": 5, "sites.partition": "iid", "strategy.name": "fedavg"}
    noise = {"noise.kind": "flip", "noise.sites": 1, "noise.rate": 0.3, "noise.spread": "fixed"}
    return data | sites | noise


def face_schedule(paper: Paper) -> Settings:
    """Return how faces are trained on: at full size, as in the paper."""
    published = {
        "model.name": "resnet18",
        "model.pretrained": True,
        "model.pooled": True,
        "rounds": 60,
        "trainer.optimizer": "adam",
        "trainer.learning-rate": 1e-4,
        "trainer.weight-decay": 1e-4,
        "trainer.schedule": "exponential",
        "trainer.batch-size": 32,
        "trainer.augment": "erase",
    }
    return paper.by_size(small=FROM_SCRATCH | {"rounds": 12}, full=published)


def methods(schedule: Settings) -> dict[str, Settings]:
    """Return the three trainers on one schedule, and cross-entropy with its own defaults too."""
    variants = {name: schedule | {"trainer.name": name} for name in TRAINERS}
    if schedule.get("model.pretrained"):
        for name in ("eac", "clex"):
            variants[name]["trainer.warm-up"] = 0  # their papers have none
        variants["eac"]["trainer.augment"] = "none"  # it erases its views itself
    own_defaults = {key: value for key, value in schedule.items() if key.startswith("model.")}
    return {"ce-defaults": own_defaults | {"trainer.name": "ce"}} | variants


def face_sweep(paper: Paper) -> Sweep:
    """Compare the methods at five sites and pooled, and add CLEX's parts one by one."""
    compared = methods(face_schedule(paper))
    federated_and_pooled = {"grid": {"sites.pooled": [False, True]}}
    variants = {name: settings | federated_and_pooled for name, settings in compared.items()}
    ablation_grid = {"sites.pooled": paper.by_size(small=[True], full=[False, True])}
    for name, change in ABLATIONS.items():
        variants[name] = compared["clex"] | change | {"grid": ablation_grid}

    comparison = {
        "caption": "Faces with 30% wrong labels.",
        "metrics": ["accuracy", "labels.memorised"],
        "group": "metrics",
        "methods": list(compared),
        "conditions": {"sites.pooled": [False, True]},
        "published": {"source": SOURCE, "columns": {"FERPlus, pooled": PUBLISHED_ON_FERPLUS}},
    }
    ablation = {
        "caption": "CLEX's parts, added one by one. The last adds the exchange of logits.",
        "metrics": ["accuracy", "labels.memorised"],
        "methods": list(PUBLISHED_ABLATION),
        "conditions": {"sites.pooled": ablation_grid["sites.pooled"]},
        "published": {"source": SOURCE, "columns": {"RAF-DB, pooled": PUBLISHED_ABLATION}},
    }
    curves = {
        "caption": "Accuracy, and the share of the wrong labels that the network repeats.",
        "metrics": ["accuracy", "labels.memorised"],
        "methods": TRAINERS,
        "conditions": {"sites.pooled": [False, True]},
    }
    return {
        "base": noisy_sites(face_data(paper)),
        "variants": variants,
        "seeds": 3,
        "names": NAMES,
        "tables": {"comparison": comparison, "ablation": ablation},
        "figures": {"curves": curves},
    }


def fashion_sweep(paper: Paper) -> Sweep:
    """Compare the methods on Fashion-MNIST, at five sites."""
    return {
        "base": noisy_sites(fashion_data(paper)),
        "variants": methods(FROM_SCRATCH),
        "seeds": 3,
        "baseline": "ce",
        "names": NAMES,
        "tables": {
            "comparison": {
                "caption": "Fashion-MNIST with 30% wrong labels.",
                "metrics": ["accuracy", "labels.memorised"],
            },
            "differences": {"statistic": "test"},
        },
        "figures": {"curves": {"metrics": ["accuracy", "labels.memorised"], "methods": TRAINERS}},
    }


def sensitivity_sweep(paper: Paper) -> Sweep:
    """Change one setting of CLEX at a time, on the pooled faces."""
    variants: dict[str, Settings] = {"clex": {}}
    for key, axis in SENSITIVITY.items():
        for value in paper.by_size(axis.small, axis.full):
            variants[variant_name(key, value)] = {key: value}

    clex = methods(face_schedule(paper))["clex"]
    return {
        "base": noisy_sites(face_data(paper)) | clex | {"sites.pooled": True},
        "variants": variants,
        "seeds": paper.by_size(small=1, full=3),
        "names": NAMES,
        "tables": {"sensitivity": {"metrics": ["accuracy", "labels.memorised"]}},
        "figures": {"variants": {"x": "method"}},
    }


def variant_name(key: str, value: float) -> str:
    """Return the name of the variant of CLEX that has this value."""
    return f"{key.removeprefix('trainer.')}-{value}"


# The figures that no sweep draws


@dataclass(frozen=True)
class TrainingFaces:
    """What a trained model makes of n of the faces that it was trained on.

    Attributes:
        features: n × d, the inputs of its classifier.
        emotions: n, the true classes.
        is_wrong: n, whether the label that it was given is wrong.
        label_probabilities: n, its probability for that label.
    """

    features: NDArray[Any]
    emotions: NDArray[Any]
    is_wrong: NDArray[np.bool_]
    label_probabilities: NDArray[Any]


def inspect_run(folder: Path, all_faces: pd.DataFrame) -> TrainingFaces:
    """Run a finished cell's model on its training faces, whose noisy labels its audits list."""
    run = fedsift.load(folder)
    audited = run.audits().sort_values("row").head(MAX_DRAWN_ROWS)
    rows = all_faces.iloc[audited["row"]]
    images = rows[["image"]]

    probabilities = run.predict_proba(images)
    label_columns = probabilities.columns.get_indexer(audited["given"])
    return TrainingFaces(
        features=run.embed(images),
        emotions=rows[LABEL].to_numpy(),
        is_wrong=rows[LABEL].to_numpy() != audited["given"].to_numpy(),
        label_probabilities=probabilities.to_numpy()[np.arange(len(rows)), label_columns],
    )


def draw_features(panel: Axes, faces: TrainingFaces) -> None:
    """Draw a t-SNE of the features, by true class. Faces with a wrong label are crosses."""
    perplexity = min(30, len(faces.features) - 1)
    points = TSNE(perplexity=perplexity, random_state=0).fit_transform(faces.features)
    for number, emotion in enumerate(np.unique(faces.emotions)):
        in_class = faces.emotions == emotion
        colour = f"C{number}"
        panel.scatter(*points[in_class & ~faces.is_wrong].T, s=4, c=colour, label=emotion)
        panel.scatter(*points[in_class & faces.is_wrong].T, s=8, c=colour, marker="x", lw=0.6)
    panel.set(xticks=[], yticks=[])


def draw_label_probabilities(panel: Axes, faces: TrainingFaces) -> None:
    """Draw histograms of the probability of the given label, for right and for wrong labels."""
    edges = np.linspace(0, 1, 21)
    for name, chosen in [("Right labels", ~faces.is_wrong), ("Wrong labels", faces.is_wrong)]:
        panel.hist(faces.label_probabilities[chosen], edges, alpha=0.6, label=name)
    separation = roc_auc_score(~faces.is_wrong, faces.label_probabilities)
    panel.text(0.5, 0.88, f"AUROC {separation:.2f}", ha="center", transform=panel.transAxes)


def panel_for_each_run(
    inspected: dict[tuple[bool, str], TrainingFaces], draw: Callable[[Axes, TrainingFaces], None]
) -> Figure:
    """Return a figure with a row for five sites and one for pooled rows, by trainer."""
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    panels = figure.subplots(2, len(TRAINERS))
    for (is_pooled, trainer), faces in inspected.items():
        draw(panels[int(is_pooled), TRAINERS.index(trainer)], faces)
    for panel, trainer in zip(panels[0], TRAINERS, strict=True):
        panel.set_title(NAMES[trainer], fontsize="medium")
    for panel, title in zip(panels[:, 0], ["Five sites", "Pooled"], strict=True):
        panel.set_ylabel(title)
    handles, labels = panels[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center", frameon=False, markerscale=2)
    return figure


def draw_sensitivity(paper: Paper, runs: pd.DataFrame) -> Figure:
    """Return accuracy against each setting. A dotted line marks the paper's value."""
    accuracies = 100 * runs.groupby("method")["accuracy"].mean()
    figure = Figure(figsize=(9, 2.2), layout="constrained")
    panels = figure.subplots(1, len(SENSITIVITY), sharey=True)
    for panel, (key, axis) in zip(panels, SENSITIVITY.items(), strict=True):
        names = {value: variant_name(key, value) for value in paper.by_size(axis.small, axis.full)}
        names[axis.published] = "clex"
        values = sorted(names)
        panel.plot(values, accuracies.reindex([names[value] for value in values]), marker="o")
        panel.axvline(axis.published, color="grey", linestyle=":")
        panel.set(xlabel=axis.title, xticks=values)
    panels[0].set_ylabel("Accuracy (%)")
    return figure


def finish(paper: Paper, results: dict[str, pd.DataFrame]) -> None:
    """Draw the sensitivity, and the features and the label probabilities of the first seed."""
    if "sensitivity" in results:
        paper.save(draw_sensitivity(paper, results["sensitivity"]), "sensitivity")
    if "faces" not in results:
        return

    runs = results["faces"]
    training_path, _ = face_files(paper)
    all_faces = pd.read_parquet(training_path)
    finished = runs[runs["error"].isna()]
    folders = finished.groupby(["sites.pooled", "method"])["folder"].first()
    inspected = {}
    for (is_pooled, method), folder in folders.items():
        variant, _, _ = method.partition(",")  # the method's name goes on with its grid's value
        if variant in TRAINERS:
            inspected[is_pooled, variant] = inspect_run(Path(runs.attrs["out"], folder), all_faces)

    features = panel_for_each_run(inspected, draw_features)
    features.supxlabel("t-SNE, by true class. Crosses have a wrong label.", fontsize="medium")
    paper.save(features, "features")
    histograms = panel_for_each_run(inspected, draw_label_probabilities)
    histograms.supxlabel("Probability of the given label", fontsize="medium")
    paper.save(histograms, "label-probabilities")


if __name__ == "__main__":
    main(sweeps, finish)
