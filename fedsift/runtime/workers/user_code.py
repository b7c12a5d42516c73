"""Send the user's networks and methods to workers that are not forks of this process."""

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

# A dataclass that is pickled by value would get a copy of MISSING, which is compared by identity.
copyreg.pickle(type(dataclasses.MISSING), lambda _: (getattr, (dataclasses, "MISSING")))


@dataclass(frozen=True)
class UserCode:
    """The user's functions and classes, ready to be sent to a worker.

    Attributes:
        folders: The sender's ``sys.path``, from which the worker imports whatever has a module.
        pickled: The objects by name. Those without a module are pickled by value.
    """

    folders: list[str]
    pickled: bytes

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        """Pack the objects that these names refer to.

        Raises:
            InputError: One of them cannot be pickled.
        """
        code = {name: user_code.resolve("A worker", name) for name in names}
        try:
            pickled = cloudpickle.dumps(code)
        except Exception as error:  # whatever an object's own pickling raises
            advice = "Put it into a module, or set engine=local."
            raise InputError(f"Your code cannot be sent to workers: {error}. {advice}") from error
        return cls([str(Path(folder).absolute()) for folder in sys.path], pickled)

    def receive(self) -> None:
        """Make the objects available in this process, under their names."""
        sys.path += [folder for folder in self.folders if folder not in sys.path]
        user_code.REGISTERED.update(pickle.loads(self.pickled))
