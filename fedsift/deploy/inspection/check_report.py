"""What a check of a site has found, and its wording for the terminal and the site's log."""

from dataclasses import dataclass, field


@dataclass
class CheckReport:
    """The findings at one site, or at the server.

    Attributes:
        subject: What was checked, such as "Site north".
        facts: What was found, and how it was read.
        doubts: What is worth a look, though it may be right.
        problems: What is surely wrong, each with its remedy.
    """

    subject: str = ""
    facts: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        """Return a line for each finding, with the most urgent last."""
        return [
            *self.facts,
            *(f"Worth a look: {doubt}" for doubt in self.doubts),
            *(f"Mend this: {problem}" for problem in self.problems),
        ]

    def __str__(self) -> str:
        return "\n  ".join([self.subject, *self.lines()])
