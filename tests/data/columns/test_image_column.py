"""A table's column of paths to images."""

import numpy as np
import pandas as pd
import pytest

from fedsift import InputError
from tests.simulations import encoded_rows


def test_label_studios_images_are_found_or_the_run_is_refused(audit, stripes):
    files = sorted(stripes.glob("*/*.png"))
    paths = [f"/data/{file.relative_to(stripes.parent).as_posix()}" for file in files]
    rows = pd.DataFrame({"image": paths, "choice": [file.parent.name for file in files]})
    rows.assign(lead_time=np.arange(60) % 7 / 3).to_csv(
        path := stripes.parent / "e.csv", index=False
    )
    assert encoded_rows(path=path, label="choice").ndim == 4
    stripes.rename(stripes.with_name("elsewhere"))
    with pytest.raises(InputError, match="'image' names were not found"):
        audit(path, label="choice")
