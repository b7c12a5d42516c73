"""start.json and opening.json: what a run began with, beside its settings."""

import json
import secrets
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from fedsift.core.errors import InputError
from fedsift.store.files import write_durably


class Start(BaseModel):
    """A run's identity, and what is needed to check that it resumes on the same data.

    Attributes:
        format: The version of both files. Format 1 had ``opening`` inside start.json.
        id: Eight random hexadecimal digits, which tell runs of the same name apart.
        notes: The notes for the user that arose before the first round.
        digests: Digests of the data. A file's is under its absolute path, and any other part's is
            under the words that a message uses for it.
        opening: In a deployment, the `RunSpec` and the sites' totals. These name each column's
            common categories, so they go into the private opening.json. start.json may be shared.
    """

    format: Literal[1, 2] = 2
    id: str = Field(default_factory=lambda: secrets.token_hex(4), pattern="^[0-9a-f]{8}$")
    notes: list[str] = []
    digests: dict[str, str] = {}
    opening: dict[str, Any] = {}

    @classmethod
    def read(cls, folder: Path) -> "Start":
        """Read a folder's start.json and any opening.json, or raise an `InputError`."""
        file = folder / "start.json"
        try:
            start = cls.model_validate_json(file.read_bytes())
            file = folder / "opening.json"
            if file.exists():
                start.opening = json.loads(file.read_bytes())
        except (OSError, ValueError):
            raise InputError(f"{file} is damaged, or of a later format.") from None
        return start

    def write(self, folder: Path) -> None:
        """Write start.json, and for a deployment's server also opening.json."""
        text = self.model_dump_json(indent=2, exclude={"opening"}) + "\n"
        write_durably(folder / "start.json", text, shared=True)
        if self.opening:
            write_durably(folder / "opening.json", json.dumps(self.opening, indent=2) + "\n")

    def file_digests(self) -> dict[str, str]:
        """Return the digests of the source files, without those of the rows read from them."""
        return {name: digest for name, digest in self.digests.items() if Path(name).is_absolute()}
