"""Scripts that measure fedsift. Some tests import their helpers."""
