"""`fedsift.plugin` offers all that the built-in baselines and trainers take from the framework."""

import ast
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest

from fedsift import plugin
from fedsift.config.registry import TRAINERS

ROOT = Path(__file__).parents[1]
SETTINGS = ("fedsift.config.strategies", "fedsift.config.trainers")

# These lie among the trainers but are framework, so what a trainer takes from them must be offered.
FRAMEWORK = {
    f"fedsift.client.trainers.{name}" for name in ("base", "choice", "exchanges", "shallow")
}


def modules_in(package):
    paths = ROOT.joinpath(*package.split(".")).glob("[!_]*.py")
    return {f"{package}.{path.stem}" for path in paths}


METHODS = modules_in("fedsift.strategies.baselines") | modules_in("fedsift.client.trainers")
METHODS -= FRAMEWORK


def internal_imports(source):
    """Return the names that a module's source takes from fedsift, and that a plug-in could not."""
    internal = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            internal += [alias.name for alias in node.names if alias.name.startswith("fedsift")]
        elif isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("fedsift")):
            internal += [alias.name for alias in node.names if not is_allowed(node.module, alias)]
    return internal


def is_allowed(module, alias):
    if module in METHODS or module in SETTINGS or module.startswith("fedsift.methods."):
        return True
    # It must be the same object, under the name that a plug-in would use.
    name = alias.asname or alias.name
    imported = getattr(import_module(module), alias.name)
    return name in plugin.__all__ and imported is getattr(plugin, name)


@pytest.mark.parametrize("module", sorted(METHODS))
def test_a_built_in_method_imports_only_what_a_plug_in_can(module):
    source = Path(import_module(module).__file__).read_text("utf-8")
    assert internal_imports(source) == []


@pytest.mark.parametrize("module", sorted(modules_in("fedsift.rivals")))
def test_a_rival_takes_only_offered_names_from_the_plug_in_module(module):
    nodes = list(ast.walk(ast.parse(Path(import_module(module).__file__).read_text("utf-8"))))
    used = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            used |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "plugin":
            used.add(f"fedsift.plugin.{node.attr}")
    offered = {"fedsift.plugin", *(f"fedsift.plugin.{name}" for name in plugin.__all__)}
    assert {name for name in used if name.startswith("fedsift")} <= offered


def test_no_trainer_escapes_the_check():
    assert {TRAINERS[name].__module__ for name in TRAINERS.built_in} <= METHODS


def test_the_check_finds_internal_names_and_namesakes():
    source = (
        "import fedsift.sim\n"
        "from fedsift.client.training import ModelRequest, Update, infer_labels\n"
    )
    assert internal_imports(source) == ["fedsift.sim", "Update", "infer_labels"]


def test_the_guide_names_everything_that_is_offered():
    guide = (ROOT / "docs/extending.md").read_text("utf-8")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", guide))))
    assert set(plugin.__all__) <= words


def documented_calls():
    """Yield the function and the arguments' names of each call that heads a row of the guide."""
    guide = (ROOT / "docs/extending.md").read_text("utf-8")
    stable_names = guide.partition("## What stays stable")[2]
    for first_cell in re.findall(r"^\| (`.*?) \| ", stable_names, re.MULTILINE):
        owner = plugin.Trainer  # of the class methods that stand without their class
        for class_name, name, call in re.findall(r"`(?:(\w+)\.)?(\w+)(?:\((.*?)\))?`", first_cell):
            if class_name:
                owner = getattr(plugin, class_name)
            if call:
                is_member = class_name or name not in plugin.__all__
                function = getattr(owner if is_member else plugin, name)
                yield function, re.findall(r"(?:^|, )(\w+)", call)


def test_arguments_have_the_names_that_the_guide_gives_them():
    calls = list(documented_calls())
    assert len(calls) > 40
    for function, documented in calls:
        parameters = inspect.signature(function).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            continue
        names = [name for name in parameters if name != "self"]
        assert names[: len(documented)] == documented, function
