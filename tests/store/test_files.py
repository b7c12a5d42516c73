"""Files are written whole or not at all."""

import os

import pytest
import torch
from safetensors.torch import save_file

from fedsift import RunError
from fedsift.store.files import batched_writes, write_atomically
from fedsift.store.site_folder import SiteFolder


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    write_atomically(tmp_path / "file", "old")

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space"):
        write_atomically(tmp_path / "file", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_sites_state_comes_back_and_a_later_format_is_refused(tmp_path):
    SiteFolder(tmp_path).save_state({"labels": torch.tensor([2, -1])}, 1, [])
    assert SiteFolder(tmp_path).load_state()["labels"].tolist() == [2, -1]
    save_file({"labels": torch.zeros(1)}, tmp_path / "state-2.safetensors", {"format": "2"})
    with pytest.raises(RunError, match="format 2"):
        SiteFolder(tmp_path).load_state()


@pytest.mark.parametrize("count", [2, 100])  # many are synced in another way
def test_a_batch_of_files_appears_at_its_end_or_not_at_all(tmp_path, count):
    paths = [tmp_path / str(number) / "file" for number in range(count)]

    def write(text, then):
        with batched_writes():
            for path in paths:
                write_atomically(path, text)
            return then()

    assert not write("first", paths[0].exists)
    with pytest.raises(ZeroDivisionError):
        write("second", lambda: 1 / 0)
    assert sorted(tmp_path.glob("*/*")) == sorted(paths)
    assert {path.read_text() for path in paths} == {"first"}
