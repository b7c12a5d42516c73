"""Write the parts of the manual that follow from the code: the keys, and what leaves a site.

.venv/bin/python scripts/reference.py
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
from fedsift.deploy.host import OWN_TASKS
from fedsift.strategies.aggregator import WithAggregator
from fedsift.strategies.private import PRIVATE
from fedsift.strategies.private_sift import PrivateSift

DOCS = Path(__file__).parents[1] / "docs"


def table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(
        "| " + " | ".join(c.replace("|", r"\|") for c in line) + " |\n" for line in lines
    )


def keys() -> str:
    """A key that several methods have with the same meaning stands once."""
    general, users = fields(Config), {}
    for registry in (STRATEGIES, TRAINERS):
        for name in registry.built_in:
            own = fields(registry.line(name).settings, registry.key.removesuffix("name"))
            for row in describe_keys({key: own[key] for key in own if key not in general}):
                users.setdefault(row, []).append(name)
    common = [(f"`{key}`", *rest) for key, *rest in describe_keys(general)]
    own = [(", ".join(names), f"`{key}`", *rest) for (key, *rest), names in users.items()]
    header = ["key", "default", "meaning"]
    return f"{table(header, common)}\n## Keys of single methods\n\n{table(['with', *header], own)}"


def tasks_by_user() -> dict[Task, list[str]]:
    """Return every task that a site may run, and what it comes with."""
    groups = {"every run": [*OWN_TASKS.values(), audit], "the kernel judge": JUDGE_TASKS}
    groups["the model as judge"] = MODEL_JUDGE_TASKS
    groups["decisions"] = TEACHING_TASKS
    for name in STRATEGIES.built_in:
        own = getattr(STRATEGIES[name], "tasks", WithAggregator.tasks)
        groups[name] = [task for task in own if task not in (*JUDGE_TASKS, *TEACHING_TASKS)]
    groups |= {name: TRAINERS[name].tasks for name in TRAINERS.built_in}
    private = PRIVATE | {"sift": PrivateSift}
    groups |= {f"private {name}": [*own.tasks, audit_privately] for name, own in private.items()}
    users: dict[Task, list[str]] = {}
    for user, tasks in groups.items():
        for task in tasks:
            users.setdefault(task, []).append(user)
    return users


def messages() -> str:
    rows: dict[tuple[str, ...], list[str]] = {}
    for task, users in tasks_by_user().items():
        names = [[task.name], task.arrays, task.values_type.model_fields]
        what = task.result_type.__doc__ if any(names[1:]) else "Nothing."
        cells = (", ".join(f"`{name}`" for name in group) for group in names)
        rows.setdefault((*cells, what.split("\n")[0].replace("``", "`")), []).extend(users)
    header = ["with", "task", "arrays", "values", "what a site sends"]
    return table(header, [(", ".join(users), *row) for row, users in rows.items()])


def pages() -> dict[Path, str]:
    """Return each page, with what stands between its two marks brought up to date."""
    marked = re.compile(r"(<!-- scripts/reference.py -->\n).*(<!-- end -->)", re.DOTALL)
    written = {}
    for path, text in {DOCS / "keys.md": keys(), DOCS / "privacy.md": messages()}.items():
        before, start, end, after = marked.split(path.read_text("utf-8"))
        written[path] = before + start + text + end + after
    return written


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
