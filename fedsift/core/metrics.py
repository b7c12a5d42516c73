"""The groups of figures in a line of metrics.jsonl. This module loads no PyTorch."""

from typing import Any

METRIC_GROUPS = ("labels", "suspicion", "bytes")
"""The entries of a line that hold a dict of figures, and not a single one."""


def flat_metrics(line: dict[str, Any]) -> dict[str, Any]:
    """Return a line with each group's figures under dotted names, such as ``bytes.up``."""
    flat: dict[str, Any] = {}
    for name, value in line.items():
        if name in METRIC_GROUPS and isinstance(value, dict):
            flat |= {f"{name}.{member}": figure for member, figure in value.items()}
        else:
            flat[name] = value
    return flat
