import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import fedsift
from fedsift.data.encoders import ImageEncoder
from fedsift.data.images import open_picture
from fedsift.models.frozen import Frozen

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "goal", "team", "oven", "flour", "the"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """Tiny untrained models, each in a folder as Hugging Face would serve it."""
    import timm
    import transformers

    root = tmp_path_factory.mktemp("encoders")
    torch.manual_seed(0)
    config = transformers.BertConfig(vocab_size=len(WORDS), intermediate_size=16, **SMALL)
    transformers.BertModel(config).save_pretrained(root / "text")
    (root / "text" / "vocab.txt").write_text("\n".join(WORDS))
    config = transformers.Dinov2Config(image_size=28, **SMALL)
    transformers.Dinov2Model(config).save_pretrained(root / "dino")
    (root / "timm").mkdir()
    model = timm.create_model("test_resnet")
    save_file(model.state_dict(), root / "timm" / "model.safetensors")
    settings = {"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}
    (root / "timm" / "config.json").write_text(json.dumps(settings))
    return root, model.eval()


def test_timm_features_are_the_models_own(encoders):
    root, model = encoders
    image = np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8)
    frozen = Frozen(str(root / "timm"), "cpu")
    frozen.suit_images(ImageEncoder(column="image", shape=(3, 32, 32)), 32)
    mean, deviation = (
        torch.tensor(model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std")
    )
    maps = model.forward_features(((torch.tensor(image) / 255 - mean) / deviation)[None])
    expected = torch.nn.functional.normalize(maps.mean((2, 3))).detach()
    np.testing.assert_allclose(frozen([image]), expected, atol=1e-3)


def test_mixed_precision_gives_like_features_in_a_cache_of_its_own(encoders):
    full, mixed, again = (
        Frozen(str(encoders[0] / "text"), "cpu", precision=precision)(["the goal", "oven"])
        for precision in ("full", "mixed", "full")
    )
    np.testing.assert_allclose(mixed, full, atol=0.02)
    assert not np.array_equal(mixed, full)
    np.testing.assert_array_equal(again, full)


def test_padding_changes_no_texts_features(encoders, cache):
    alone = Frozen(str(encoders[0] / "text"), "cpu")(["goal"])
    shutil.rmtree(cache)
    padded = Frozen(str(encoders[0] / "text"), "cpu")(["goal", "the oven " * 300])
    np.testing.assert_allclose(padded[:1], alone, atol=1e-3)


def test_images_are_encoded_once_whatever_their_names(
    audit, encoders, stripes, monkeypatch, capsys
):
    forward, seen = Frozen._forward, []
    monkeypatch.setattr(
        Frozen, "_forward", lambda f, items: seen.extend(items) or forward(f, items)
    )
    settings = {"model": {"backbone": encoders[0] / "dino", "resolution": 28}}
    first = audit(stripes, progress=True, **settings)
    assert len(seen) == 60 + 1  # a blank one gives the width
    assert "Encoding 72/72" in capsys.readouterr().out  # test rows are audited and scored

    moved = stripes.rename(stripes.with_name("moved"))
    second = audit(moved, **settings)
    predicted = fedsift.load(first["out"]).predict(moved)
    assert (len(seen), len(predicted)) == (61, 60)
    assert second["model_sha256"] == first["model_sha256"]

    open_picture(moved / "across" / "0.png").rotate(90).save(moved / "across" / "0.png")
    fedsift.load(first["out"]).predict(moved)
    assert len(seen) == 62


def test_text_is_encoded_beside_other_columns(audit, encoders, tmp_path, cache):
    cache.write_text("a file, so that no cache can be made")
    rng, truth = np.random.default_rng(0), np.arange(80) % 2
    text = [" ".join(["the", *rng.choice(WORDS[5 + 2 * t : 7 + 2 * t], 5)]) for t in truth]
    table = pd.DataFrame({"text": text, "x": rng.normal(size=80)})
    folder = shutil.copytree(encoders[0] / "text", tmp_path / "text")

    out = audit(table, f"model.backbone={folder}", label=truth, rounds=8)["out"]

    assert (fedsift.load(out).predict(table)["predicted"] == truth).mean() > 0.9
    shutil.copy(encoders[0] / "dino" / "model.safetensors", folder)
    with pytest.raises(fedsift.InputError, match="have changed"):
        fedsift.load(out).predict(table)


def test_an_encoder_that_does_not_fit_the_data_is_refused(audit, encoders, stripes, blobs):
    table = blobs(["a", "b"] * 20)
    for data, name, message in [
        (stripes, encoders[0] / "text", "is for text, but the data is images"),
        (table, encoders[0] / "text", "no column holds free text"),
        (table, encoders[0] / "dino", "is for images"),
        (table, "resnet-18", "Did you mean 'resnet18'"),
        (table, stripes, "needs config.json"),
    ]:
        with pytest.raises(fedsift.InputError, match=message):
            audit(data, f"model.backbone={name}", label="label")


def test_being_offline_gets_a_clear_message(audit, stripes, cache, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(fedsift.InputError, match="not in the cache, and Hugging Face cannot be"):
        audit(stripes, "model.backbone=resnet18")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_gives_the_same_features(encoders, cache):
    on_cuda = Frozen(str(encoders[0] / "text"), "cuda")(["the goal"])
    shutil.rmtree(cache)
    np.testing.assert_allclose(
        Frozen(str(encoders[0] / "text"), "cpu")(["the goal"]), on_cuda, atol=1e-2
    )
