"""What a command that changes a deployment tells its user."""

import shlex
from dataclasses import dataclass, field


@dataclass
class Summary:
    """The result of a change to a deployment. Printing it gives what the command prints.

    Attributes:
        done: What has been changed, and anything to know about it.
        to_do: The steps that remain, in order. Each says who takes it.
        fingerprint: That of the key or the roster, if people should compare one.
    """

    done: list[str] = field(default_factory=list)
    to_do: list[str] = field(default_factory=list)
    fingerprint: str | None = None

    def __str__(self) -> str:
        lines = list(self.done)
        if self.to_do:
            lines += ["", "What remains to be done:"]
            lines += [f"  {number}. {step}" for number, step in enumerate(self.to_do, start=1)]
        return "\n".join(lines)


def command_text(*words: object) -> str:
    """Return a ``fedsift deploy`` command for a message, quoted so that a shell takes it."""
    return f"`fedsift deploy {shlex.join(map(str, words))}`"
