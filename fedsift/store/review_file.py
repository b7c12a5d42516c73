"""review.safetensors: a site's rows and the grounds of its verdicts, for `fedsift review`.

It lets a review do without the source files, which a deployed site's reviewer may not have.
"""

import json
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fedsift.auditing.stages.verdicts import Grounds
from fedsift.core.codec import pack, parse, unpack
from fedsift.core.decisions import Decisions
from fedsift.core.errors import InputError, StoreError
from fedsift.core.tensors import Tensors
from fedsift.data.sheet import Sheet
from fedsift.data.site_data import SiteData
from fedsift.evaluation.metrics.paired import Alone
from fedsift.store.migrations import review_from_1
from fedsift.store.tensor_file import load_tensors, save_tensors

FORMAT = "2"


@dataclass(frozen=True)
class StoredReview:
    site: SiteData
    classes: list[str]
    columns: dict[str, str]  # those that are features, each with its encoder's kind
    grounds: Grounds
    seed: int
    left: list[str]  # see `guarantee.what_left`
    alone: Alone | None = None


def save_review(path: Path, review: StoredReview) -> None:
    """The features, which take most of the room, are stored once, rounded and compressed."""
    site, grounds, tensors = review.site, review.grounds, Tensors()
    assert site.sheet
    rows = grounds.rows
    inputs = pa.compress(((rows.inputs / rows.length).astype(np.float16)).tobytes(), "zstd")
    content = {
        "site": {name: getattr(site, name) for name in ("name", "evidence", "rows", "site_in_id")},
        "names": {"files": _joined(site.files), "ids": _joined(site.ids)},
        "decisions": site.decisions,
        "alone": review.alone,
        "sheet": vars(site.sheet) | {"paths": _joined(site.sheet.paths)},
        "inputs": np.frombuffer(inputs, np.uint8),
        "grounds": replace(grounds, rows=replace(rows, inputs=np.zeros(0), believed=np.zeros(0))),
        "rest": {name: getattr(review, name) for name in ("classes", "columns", "seed", "left")},
    }
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that Ray's are read-only
        text = json.dumps(pack(content, tensors))
    tensors["content"] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    save_tensors(path, FORMAT, tensors)


def load_review(path: Path) -> StoredReview:
    try:
        tensors, texts = load_tensors(path, "1", FORMAT)
        content = unpack(json.loads(tensors["content"].numpy().tobytes()), tensors)
        if texts["format"] == "1":
            content = review_from_1(content)
        grounds, sheet = parse(Grounds, content["grounds"]), content["sheet"]
        shape = len(grounds.seen), len(grounds.rows.centre)
        raw = pa.decompress(content["inputs"], 2 * shape[0] * shape[1], "zstd")
    except (StoreError, KeyError, ValueError, OSError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
    inputs = np.frombuffer(raw, np.float16).reshape(shape) * np.float32(grounds.rows.length)
    rows = replace(grounds.rows, inputs=inputs, believed=grounds.beliefs.posterior)
    names = {key: np.array(json.loads(own), object) for key, own in content["names"].items() if own}
    site = SiteData(
        **content["site"] | names,
        features=inputs,
        decisions=content["decisions"] and parse(Decisions, content["decisions"]),
        sheet=Sheet(**sheet | {"paths": sheet["paths"] and json.loads(sheet["paths"])}),
    )
    alone = parse(Alone, content["alone"]) if content.get("alone") else None
    return StoredReview(site, grounds=replace(grounds, rows=rows), alone=alone, **content["rest"])


def _joined(names: Any) -> str | None:
    """As one text, since `pack` would visit a list's items one by one."""
    return None if names is None else json.dumps(list(map(str, names)))
