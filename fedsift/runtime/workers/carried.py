"""Take the user's own code to workers that are not copies of this process."""

import copyreg
import dataclasses
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import cloudpickle

from fedsift.config import user_code
from fedsift.core.errors import InputError

# A dataclass that travels by value would get a copy of this marker, which is known by its identity.
copyreg.pickle(type(dataclasses.MISSING), lambda _: (getattr, (dataclasses, "MISSING")))


@dataclass(frozen=True)
class Carried:
    """What has a module is imported from the same folders. The rest travels by value."""

    folders: list[str]
    pickled: bytes

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        code = {name: user_code.resolve("A worker", name) for name in names}
        try:
            pickled = cloudpickle.dumps(code)
        except Exception as error:  # whatever an object's own pickling raises
            advice = "Put it into a module, or set engine=local."
            raise InputError(f"Your code cannot be sent to workers: {error}. {advice}") from error
        return cls([str(Path(folder).absolute()) for folder in sys.path], pickled)

    def receive(self) -> None:
        sys.path += [folder for folder in self.folders if folder not in sys.path]
        user_code.REGISTERED.update(pickle.loads(self.pickled))
