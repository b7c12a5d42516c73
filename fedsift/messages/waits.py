"""Flower sleeps for a second when a piece of a message is still on its way, as most are."""

from flwr.supercore.inflatable.inflatable_utils import (
    pull_and_inflate_object_from_tree,
    pull_objects,
)


def shorten_waits() -> None:
    """For the rest of this process. Flower's callers offer no way to pass the argument."""
    for pull in (pull_objects, pull_and_inflate_object_from_tree):
        pull.__kwdefaults__ = (pull.__kwdefaults__ or {}) | {"initial_backoff": 0.05}
