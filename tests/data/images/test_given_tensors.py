"""Arrays and tensors from Python reach a network of the user's own as they came."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedsift
from fedsift import InputError
from tests.simulations import simulated

LABELS = np.arange(90) % 3
QUICK = {"strategy.name": "fedavg", "rounds": 2, "sites.count": 2, "audit.judge": "model"}


def draw(*shape):
    return torch.rand(90, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def contents(rows):
    return {(row.dtype, row.shape, *row.flatten().tolist()) for row in rows}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "wrap"),
    [
        ((draw(5) * 2**40).long(), TensorDataset),
        (draw(5) * 1000 + 1e-9, None),
        (draw(5).bfloat16(), None),
        (draw(8) > 0.5, None),
        ((37 + draw(6, 4) / 10).float(), None),
        (draw(6, 3).half(), TensorDataset),
        ((draw(4, 4, 3) * 255).byte(), None),
        (draw(1, 4, 4).float(), None),
        (draw(2, 3, 2, 2).float(), TensorDataset),
    ],
)
def test_rows_keep_their_type_shape_and_values(audit, rows, wrap):
    seen = []

    class Spy(nn.Linear):
        def __init__(self, shape, outputs):
            assert shape == rows.shape[1:]
            super().__init__(rows[0].numel(), outputs)

        def forward(self, batch):
            if not (batch == 1).all():  # the rows that size lazy layers
                seen.extend(batch.clone())
            features = batch.flatten(1).float().sin()
            batch.zero_()  # which must not reach the site's own rows
            return super().forward(features)

    data = wrap(rows, torch.from_numpy(LABELS)) if wrap else (rows, LABELS)
    result = audit(data, model={"name": Spy})
    assert not [note for note in result["notes"] if "left out" in note]
    assert contents(seen) == contents(rows)
    seen.clear()
    fedsift.load(result["out"], model=Spy).predict(data if wrap else rows)
    assert contents(seen) == contents(rows)


class Tokens(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.table = nn.Embedding(30, outputs)

    def forward(self, ids):
        return self.table(ids).sum(1)


@pytest.fixture
def ids():
    ids = np.random.default_rng(0).integers(4, 30, size=(90, 3))
    ids[np.arange(90), np.arange(90) // 30] = LABELS + 1
    return ids


@pytest.mark.slow
def test_token_ids_train_an_embedding_and_are_predicted_from_a_file(run, ids, tmp_path):
    settings = {"data.path": (ids, LABELS), "model.name": Tokens, "trainer.learning-rate": 2}
    model = fedsift.load(run(QUICK, settings, "rounds=15")["out"], model=Tokens)
    assert (model.predict(ids)["predicted"] == LABELS).mean() > 0.85
    pd.DataFrame(ids, columns=["x1", "x2", "x3"]).to_csv(tmp_path / "new.csv", index=False)
    assert model.predict_proba(tmp_path / "new.csv").equals(model.predict_proba(ids))
    with pytest.raises(InputError, match="int64, which cannot hold"):
        model.predict(ids + 0.5)
    with pytest.raises(InputError, match=r"shape \(3,\), not \(2,\)"):
        model.predict(ids[:, :2])


def test_ids_that_cannot_train_are_refused_at_the_start(run, ids):
    settings = QUICK | {"model.name": Tokens, "data.test-fraction": 0}
    with pytest.raises(InputError, match="Mixup blends rows"):
        run(settings, {"data.path": (ids, LABELS), "trainer.name": "mixup"})
    ids[77, 1] = 30
    with pytest.raises(InputError, match="index out of range"):
        run(settings, {"data.path": (ids, LABELS)})


def test_the_ids_in_a_dict_are_the_only_feature(run, ids):
    class Encoded(Dataset):
        def __len__(self):
            return len(ids)

        def __getitem__(self, n):
            return {"input_ids": ids[n], "attention_mask": ids[n] > 0, "label": LABELS[n]}

    result = run(QUICK, {"data.path": Encoded(), "model.name": Tokens})
    assert any("Left out: attention_mask" in note for note in result["notes"])


def linear(shape, outputs):
    return nn.Linear(shape[0], outputs)


def convolution(shape, outputs):
    return nn.Sequential(nn.Conv2d(shape[0], outputs, 4), nn.Flatten())


def test_doubles_are_converted_for_a_network_of_floats(run):
    rows = draw(5).numpy()
    doubles, floats = (
        run(QUICK, {"data.path": (each, LABELS), "model.name": linear})
        for each in (rows, rows.astype(np.float32))
    )
    assert doubles["model_sha256"] == floats["model_sha256"]
    assert any("converted to float32" in note for note in doubles["notes"])


@pytest.mark.parametrize(
    ("rows", "factory"),
    [
        ((draw(4, 4, 3) * 255).byte().numpy(), convolution),
        (np.where(draw(5) > 0.99, np.nan, draw(5)), linear),
    ],
)
def test_a_network_that_cannot_take_the_rows_gets_them_prepared(run, rows, factory):
    result = run(QUICK, {"data.path": (rows, LABELS), "model.name": factory})
    assert "cannot train on the rows as they came" in result["notes"][0]
    assert fedsift.load(result["out"], model=factory).predict_proba(rows).notna().all(axis=None)


@pytest.mark.slow
def test_the_judge_still_sees_columns_on_one_scale(audit, by_row):
    noise = np.random.default_rng(0).normal(size=(90, 4))
    rows = (4 * np.eye(4)[LABELS] + noise) * [0.001, 0.001, 0.001, 1000]
    labels = np.where(np.arange(90) < 3, (LABELS + 1) % 3, LABELS)
    suspicion = by_row(audit(rows, model={"name": linear}, label=labels))["suspicion"]
    assert set(suspicion.nlargest(3).index) == {0, 1, 2}


@pytest.mark.slow
def test_measurements_are_not_rounded_for_fedsifts_own_networks(audit, by_row):
    noise = np.random.default_rng(0).normal(0, 0.02, (90, 6, 4))
    series = 200 + 0.1 * LABELS[:, None, None] + noise
    result = audit(series, "rounds=30", label=LABELS)
    assert result["accuracy"] > 0.9
    rows = by_row(result)
    assert (rows["suggested"].astype(int) == LABELS).all()
    assert rows["confidence"].median() > 0.8
    assert rows["id"].str.fullmatch("r[0-9a-f]{16}").all()  # no row is taken for a copy


def small_run(run, path, factory, *settings, **data):
    words = "strategy.name=fedavg", "sites.count=2", "rounds=2", "audit.judge=model", *settings
    return run(*words, data={"path": path, **data}, model={"name": factory})


def separated(rows=120):
    labels = np.arange(rows) % 3
    noise = np.random.default_rng(0).normal(size=(rows, 6))
    return (5 * np.eye(6)[labels] + noise).astype(np.float32), labels


def one_layer(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), outputs))


@pytest.mark.slow
def test_a_nan_that_only_new_rows_have_gives_no_wrong_class_in_silence(run):
    rows, labels = separated()
    gapped = rows.copy()
    gapped[::2, 5] = np.nan
    result = small_run(
        run, (rows, labels), one_layer, "trainer.batch-size=4", test=(gapped, labels)
    )
    assert result["accuracy"] > 0.9
    model = fedsift.load(small_run(run, (rows, labels), one_layer)["out"], model=one_layer)
    with pytest.raises(InputError, match="gives NaN for 60 rows"):
        model.predict(gapped)


@pytest.mark.slow
def test_a_data_sets_images_and_their_files_are_predicted_alike(run, tmp_path, png):
    pixels = np.random.default_rng(0).integers(256, size=(60, 3, 8, 8), dtype=np.uint8)
    images = torch.from_numpy(pixels) / 255
    dataset = TensorDataset(images, torch.arange(60) % 3)
    model = fedsift.load(small_run(run, dataset, one_layer)["out"], model=one_layer)
    (tmp_path / "first.png").write_bytes(png(pixels[0].transpose(1, 2, 0)))
    expected = model.predict_proba(images[:1]).to_numpy()
    for same in (pixels[:1], tmp_path / "first.png"):
        assert model.predict_proba(same).to_numpy() == pytest.approx(expected, abs=1e-6)

    of_array = small_run(run, (images.numpy(), np.arange(60) % 3), one_layer)
    with pytest.raises(InputError, match="not bytes"):
        fedsift.load(of_array["out"], model=one_layer).predict(pixels)


def test_an_attention_mask_is_not_taken_for_the_label():
    rows, labels = map(torch.from_numpy, separated())
    dataset = TensorDataset(rows, (rows > 0).long(), labels)
    simulation = simulated(QUICK | {"data.path": dataset, "model.name": one_layer})
    assert list(simulation.spec.classes) == ["0", "1", "2"]


class SkippingNetwork(nn.Module):
    """Stochastic depth: each block is left out of half of the batches."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.blocks = nn.ModuleList(nn.BatchNorm1d(6) for _ in range(8))
        self.last = nn.Linear(6, outputs)

    def forward(self, rows):
        for block in self.blocks:
            if not self.training or torch.rand(()) < 0.5:
                rows = rows + 0.1 * block(rows)
        return self.last(rows)


def test_layers_that_the_trials_first_step_skips_keep_statistics(run, metrics):
    result = small_run(run, separated(), SkippingNetwork)
    assert [line["sites"] for line in metrics(result)] == [2, 2]
