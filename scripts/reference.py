"""Regenerate the manual's tables of keys and of what leaves a site, from the code's docstrings.

Run it as ``.venv/bin/python scripts/reference.py``.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from fedsift.auditing.tasks.audit import audit, audit_privately
from fedsift.auditing.tasks.judge import JUDGE_TASKS, MODEL_JUDGE_TASKS
from fedsift.auditing.tasks.teaching import TEACHING_TASKS
from fedsift.config.parse import fields
from fedsift.config.registry import STRATEGIES, TRAINERS
from fedsift.config.schema import Config
from fedsift.console.listing import describe_keys
from fedsift.core.task import Task
from fedsift.deploy.run.decisions import find_decisions
from fedsift.deploy.run.host import HOST_TASKS
from fedsift.strategies.aggregator import WithAggregator
from fedsift.strategies.private import PRIVATE
from fedsift.strategies.private_sift import PrivateSift

DOCS = Path(__file__).parents[1] / "docs"
_GENERATED_PART = re.compile(r"(<!-- scripts/reference.py -->\n).*(<!-- end -->)", re.DOTALL)


def pages() -> dict[Path, str]:
    """Return the text of each page, with the part between its two markers brought up to date."""
    generated_parts = {DOCS / "keys.md": key_tables(), DOCS / "privacy.md": message_table()}
    texts = {}
    for path, generated in generated_parts.items():
        before, start_marker, end_marker, after = _GENERATED_PART.split(path.read_text("utf-8"))
        texts[path] = before + start_marker + generated + end_marker + after
    return texts


def key_tables() -> str:
    """Return a table of the general keys, and one of the keys of single methods.

    A key that has the same default and meaning in several methods is listed once.
    """
    general = fields(Config)
    methods_by_row: dict[tuple[str, ...], list[str]] = {}
    for registry in (STRATEGIES, TRAINERS):
        prefix = registry.key.removesuffix("name")
        for method in [*registry.built_in, *registry.rivals]:
            all_fields = fields(registry.line(method).settings, prefix)
            extra_fields = {key: field for key, field in all_fields.items() if key not in general}
            for row in describe_keys(extra_fields):
                methods_by_row.setdefault(row, []).append(method)

    general_rows = [
        (f"`{key}`", default, meaning) for key, default, meaning in describe_keys(general)
    ]
    method_rows = [
        (", ".join(methods), f"`{key}`", default, meaning)
        for (key, default, meaning), methods in methods_by_row.items()
    ]
    general_table = markdown_table(["key", "default", "meaning"], general_rows)
    method_table = markdown_table(["with", "key", "default", "meaning"], method_rows)
    return f"{general_table}\n## Keys of single methods\n\n{method_table}"


def message_table() -> str:
    """Return a table of what a site sends for each task."""
    users_by_row: dict[tuple[str, ...], list[str]] = {}
    for task, users in users_by_task().items():
        values = task.values_type.model_fields
        description = "Nothing."
        if task.arrays or values:
            description = task.result_type.__doc__.split("\n")[0].replace("``", "`")
        row = (f"`{task.name}`", _code_list(task.arrays), _code_list(values), description)
        users_by_row.setdefault(row, []).extend(users)
    rows = [(", ".join(users), *row) for row, users in users_by_row.items()]
    return markdown_table(["with", "task", "arrays", "values", "what a site sends"], rows)


def users_by_task() -> dict[Task, list[str]]:
    """Return every task that a site may run, with the methods and features that use it."""
    every_run = [task for task in HOST_TASKS.values() if task is not find_decisions]
    tasks_by_user = {
        "every run": [*every_run, audit],
        "the kernel judge": JUDGE_TASKS,
        "the model as judge": MODEL_JUDGE_TASKS,
        "decisions": [find_decisions, *TEACHING_TASKS],
    }
    already_listed = (*JUDGE_TASKS, *TEACHING_TASKS)
    for name in [*STRATEGIES.built_in, *STRATEGIES.rivals]:
        tasks = getattr(STRATEGIES[name], "tasks", WithAggregator.tasks)
        tasks_by_user[name] = [task for task in tasks if task not in already_listed]
    for name in [*TRAINERS.built_in, *TRAINERS.rivals]:
        tasks_by_user[name] = TRAINERS[name].tasks
    for name, strategy in (PRIVATE | {"sift": PrivateSift}).items():
        tasks_by_user[f"private {name}"] = [*strategy.tasks, audit_privately]

    users: dict[Task, list[str]] = {}
    for user, tasks in tasks_by_user.items():
        for task in tasks:
            users.setdefault(task, []).append(user)
    return users


def markdown_table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    """Return a Markdown table, with any ``|`` in a cell escaped."""
    lines = []
    for row in [header, ["---"] * len(header), *rows]:
        cells = [cell.replace("|", r"\|") for cell in row]
        lines.append("| " + " | ".join(cells) + " |\n")
    return "".join(lines)


def _code_list(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
