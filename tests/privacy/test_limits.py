"""What methods may send, and that they ask `Limits` for it."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch

import fedsift
from fedsift.config.parse import parse
from fedsift.privacy.limits import Limits

PACKAGE = Path(fedsift.__file__).parent
METHOD_FOLDERS = ("strategies", "client/trainers", "auditing", "methods")


def reads_privacy_settings(source):
    """Say whether code has ``x.privacy``, or looks a privacy key up by its name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr == "privacy":
            return True
        keys = []
        if isinstance(node, ast.Subscript):
            keys = [node.slice]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("get", "getattr")):
            keys = node.args
        if any(ast.unparse(key).startswith("'privacy") for key in keys):
            return True
    return False


def test_only_the_choice_of_a_strategy_reads_the_privacy_settings():
    readers = [
        path.relative_to(PACKAGE).as_posix()
        for folder in METHOD_FOLDERS
        for path in (PACKAGE / folder).rglob("*.py")
        if reads_privacy_settings(path.read_text("utf-8"))
    ]
    assert readers == ["strategies/choice.py"]


@pytest.mark.parametrize(
    "source",
    ["config.privacy.level", 'config.flat()["privacy.level"]', 'getattr(config, "privacy")'],
)
def test_each_way_to_read_the_settings_is_noticed(source):
    assert reads_privacy_settings(source)


def test_the_limits_follow_the_settings():
    assert Limits.of(parse({})) == Limits(3, must_hide_rows=False, allows_exact_figures=True)
    assert Limits.of(parse({"privacy.least-rows": 5})).min_rows == 5
    assert Limits.of(parse({"privacy.level": "masked"})).must_hide_rows
    assert not Limits.of(parse({"privacy.epsilon": 2})).allows_exact_figures


def test_a_sum_needs_the_minimum_number_of_rows():
    limits = Limits(min_rows=3)
    assert limits.allows_sum(3)
    assert limits.allows_sum(np.array([0, 2, 3])).tolist() == [False, False, True]


def test_a_rare_class_is_withheld():
    memberships = torch.eye(2)[[0, 0, 0, 1, 1]]
    assert Limits(min_rows=3).without_rare_classes(memberships).sum(0).tolist() == [3, 0]


def test_a_class_is_exposed_if_a_site_could_subtract_all_but_a_few_of_its_rows():
    site_counts = np.array([[50, 50, 50], [1, 3, 0]])
    assert Limits(min_rows=3).exposed_classes(site_counts).tolist() == [True, False, False]
