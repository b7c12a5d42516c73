"""The settings that a server sends to its deployed sites."""

import pytest

from fedsift.data.columns.encoders import MatrixEncoder
from fedsift.deploy.run.protocol import RunSpec
from fedsift.models.networks.architecture import Architecture
from fedsift.models.spec import ModelSpec
from fedsift.store.migrations import migrate_terms

BACKBONE = {"name": "owner/encoder", "revision": None, "sha256": "0" * 64, "resolution": None}


def load_stored_run(backbone, settings):
    """Load a run as opening.json stores it."""
    model = ModelSpec(
        architecture=Architecture("mlp", (4,), 8, 8, "linear", 2),
        classes=["a", "b"],
        encoder=MatrixEncoder(width=4),
    )
    card = model.model_dump(mode="json") | {"backbone": backbone}
    stored = {"run": "first", "id": "0123abcd", "given": settings, "card": card}
    return RunSpec.model_validate(migrate_terms(stored))


def test_sites_pool_plainly_for_a_stored_run_that_names_no_pooling():
    run = load_stored_run(BACKBONE, {"seed": 1})
    assert run.given == {"seed": 1, "model.pooling": "plain"}
    assert RunSpec.model_validate_json(run.model_dump_json()).given == run.given


@pytest.mark.parametrize("backbone", [None, BACKBONE | {"pooling": "own"}])
def test_other_runs_keep_their_settings(backbone):
    assert load_stored_run(backbone, {"seed": 1}).given == {"seed": 1}
