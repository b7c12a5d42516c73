"""What the model's figures are measured on, in the words that the report's sections share."""

from typing import Any

from fedsift.core.errors import counted


def has_given_labels(result: dict[str, Any]) -> bool:
    """Say whether the model was scored against labels that may be wrong."""
    return result.get("test_labels") == "given"


def scored_row_count(result: dict[str, Any]) -> int:
    """Return the number of rows that the model was scored on, for a result that has a matrix."""
    return int(result.get("scored_rows") or sum(map(sum, result["confusion"])))


def scored_rows_words(result: dict[str, Any]) -> str:
    """Say in a sentence which rows and which labels the model was scored on."""
    labels = "labels"
    if "test_labels" in result:
        labels = "given labels, wrong ones included" if has_given_labels(result) else "true labels"
    rows = counted(scored_row_count(result), f"{result['scored_on']} row")
    return f"The model was scored on {rows} that it did not train on, against their {labels}."
