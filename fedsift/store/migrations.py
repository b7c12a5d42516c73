"""Read the older versions of stored formats."""

from typing import Any

import numpy as np

from fedsift.core.evidence import NO_LABEL
from fedsift.core.tensors import Tensors

_RENAMED = {"finished": "done", "unfit": "judge_error", "optimizer.kept": "optimizer"}
_OF_EVERY_AGGREGATOR = ("finished", "sets", "stopping", "labels_changed")


def checkpoint_from_1(packed: Any, tensors: Tensors) -> dict[str, Any]:
    """Format 1 held attributes by their paths. A state takes the fields that it has from these."""
    old = _unpacked(packed, tensors)
    memory = old["memory"]
    ledger = {name: memory.pop(f"courier.{name}") for name in ("exchanges", "versions", "failures")}
    ledger |= {f"bytes_{way}": size for way, size in memory.pop("courier.bytes").items()}
    if "shares" in memory:  # under differential privacy
        ledger["releases"] = memory.get("releases", 0)
    state = {_RENAMED.get(path, path): value for path, value in memory.items()}
    state |= {"weights": old["weights"], "trainer": {}}
    state["memory"] = {path: memory[path] for path in memory if path not in _OF_EVERY_AGGREGATOR}
    if sets := memory["sets"]["arrays"]:
        state["trainer"]["constants"] = {"dpcls.sets": sets["sets.classes"]}
        state["trainer"]["totals"] = {"dpcls.totals": sets["sets.totals"]}
    if flower := [path for path in memory if path.startswith("flower.")]:
        state["optimizer"] = {path.removeprefix("flower."): memory[path] for path in flower}
    return {"state": state, "ledger": ledger, "metrics": old["metrics"]}


def review_from_1(content: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had lower probabilities in the place of relabels, and bounded no noise.

    Its relabels aimed at a mean of 0.95, so each row that reaches that by itself stays one.
    """
    old = content["grounds"]["beliefs"]
    assured = old["assured"]
    beliefs = {
        "posterior": old["posterior"],
        "relabels": np.where(assured.max(1) >= 0.95, assured.argmax(1), NO_LABEL),
        "kept": old["kept"],
        "conflicting": np.zeros(len(assured), bool),
        "measures": old["learned"],
    }
    return content | {"grounds": content["grounds"] | {"beliefs": beliefs}}


def _unpacked(value: Any, tensors: Tensors) -> Any:
    """All but plain values were a pair: a kind, and its content."""
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in ("tensor", "array"):
        return tensors[content] if kind == "tensor" else tensors[content].numpy()
    if kind == "dict":
        return {_unpacked(key, tensors): _unpacked(item, tensors) for key, item in content}
    return {"list": list, "tuple": tuple, "set": set}[kind](_unpacked(c, tensors) for c in content)
