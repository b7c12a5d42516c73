"""Flower looks for the apps inside the project."""

from fedsift.apps import client_app, server_app

__all__ = ["client_app", "server_app"]
