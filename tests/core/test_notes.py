"""Collecting the notes of a run, in nested blocks and in threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from fedsift.core.notes import add_note, add_notes, collect_notes, discard_notes, notes_so_far


def test_a_note_goes_to_the_innermost_collector_only():
    add_note("nobody collects this")
    with collect_notes() as outer:
        add_note("first")
        with collect_notes() as inner:
            add_notes(["a", "b"])
        with discard_notes():
            add_note("dropped")
        add_note("second")
        assert notes_so_far() == ["first", "second"]
    assert inner == ["a", "b"]
    assert outer == ["first", "second"]
    assert notes_so_far() == []


def test_an_error_restores_the_outer_collector():
    with collect_notes() as notes:
        with pytest.raises(ZeroDivisionError), discard_notes():
            _ = 1 / 0
        add_note("after")
    assert notes == ["after"]


def test_threads_do_not_share_notes():
    with collect_notes() as notes, ThreadPoolExecutor(1) as pool:
        pool.submit(add_note, "from another thread").result()
    assert notes == []
