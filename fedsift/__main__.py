"""Run the ``fedsift`` command as ``python -m fedsift``."""

from fedsift.cli import main

main()
