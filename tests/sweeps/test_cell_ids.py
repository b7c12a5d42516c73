"""What makes a cell count as changed."""

import pytest

from fedsift.sweeps.cell_ids import CellHasher


@pytest.mark.parametrize("key", ["data.path", "data.test", "privacy.public"])
def test_a_file_counts_by_its_content_and_not_by_its_folder(tmp_path, key):
    def id_with(folder, content):
        path = tmp_path / folder / "rows.csv"
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
        return CellHasher({}, tmp_path / "out").ids({key: str(path)}, [0])

    first = id_with("here", "x\n1\n")
    assert id_with("there", "x\n1\n") == first
    assert id_with("here", "x\n2\n") != first
