"""A finished audit for the tests to review."""

import subprocess
import sys

import pytest


@pytest.fixture
def served():
    """Start `fedsift review` on a folder. Return its address and its process."""
    processes = []

    def served(*words):
        command = [sys.executable, "-m", "fedsift", "review", *map(str, words)]
        processes.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return process.stdout.readline().split()[-1], process

    yield served
    for process in processes:
        process.kill()
        process.communicate()
