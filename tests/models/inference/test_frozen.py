"""Frozen encoders of images and text, and their cache of features."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file

import fedsift
from fedsift.data.columns.encoders import ImageEncoder
from fedsift.data.images.decoding import open_picture
from fedsift.models.inference.encoder_networks import ImageNetwork
from fedsift.models.inference.frozen import FrozenEncoder
from tests.pretend_cuda import pretend_cuda

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "goal", "team", "oven", "flour", "the"]
IMAGE = np.random.default_rng(0).integers(256, size=(3, 32, 32), dtype=np.uint8)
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


@pytest.mark.slow
def test_timm_features_are_the_models_own(encoders):
    root, model = encoders
    frozen = FrozenEncoder(str(root / "timm"), "cpu")
    frozen.suit_images(ImageEncoder(column="image", shape=(3, 32, 32)), 32)
    mean, deviation = (
        torch.tensor(model.pretrained_cfg[k])[:, None, None] for k in ("mean", "std")
    )
    maps = model.forward_features(((torch.tensor(IMAGE) / 255 - mean) / deviation)[None])
    expected = torch.nn.functional.normalize(maps.mean((2, 3))).detach()
    np.testing.assert_allclose(frozen([IMAGE]), expected, atol=1e-3)


@pytest.mark.slow
def test_mixed_precision_gives_like_features_in_a_cache_of_its_own(encoders):
    full, mixed, again = (
        FrozenEncoder(str(encoders[0] / "text"), "cpu", precision=precision)(["the goal", "oven"])
        for precision in ("full", "mixed", "full")
    )
    np.testing.assert_allclose(mixed, full, atol=0.02)
    assert not np.array_equal(mixed, full)
    np.testing.assert_array_equal(again, full)


@pytest.mark.slow
def test_padding_changes_no_texts_features(encoders, cache):
    alone = FrozenEncoder(str(encoders[0] / "text"), "cpu")(["goal"])
    shutil.rmtree(cache)
    padded = FrozenEncoder(str(encoders[0] / "text"), "cpu")(["goal", "the oven " * 300])
    np.testing.assert_allclose(padded[:1], alone, atol=1e-3)


@pytest.fixture
def seen(monkeypatch):
    """The pixels of each image that has been given to an encoder's network."""
    images = []

    def recording(network, pixels, forward=ImageNetwork.forward):
        images.extend(pixels)
        return forward(network, pixels)

    monkeypatch.setattr(ImageNetwork, "forward", recording)
    return images


@pytest.mark.slow
def test_images_are_encoded_once_whatever_their_names(audit, encoders, stripes, seen, capsys):
    settings = {"model": {"backbone": encoders[0] / "dino", "resolution": 28}}
    first = audit(stripes, progress=True, **settings)
    assert len(seen) == 60 + 3  # a sample is tried twice, and then gives the width
    assert "Encoding 72/72" in capsys.readouterr().out  # test rows are audited and scored

    moved = stripes.rename(stripes.with_name("moved"))
    second = audit(moved, **settings)
    predicted = fedsift.load(first["out"]).predict(moved)
    assert (len(seen), len(predicted)) == (63, 60)
    assert second["model_sha256"] == first["model_sha256"]

    open_picture(moved / "across" / "0.png").rotate(90).save(moved / "across" / "0.png")
    fedsift.load(first["out"]).predict(moved)
    assert len(seen) == 64


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text", "dino", "timm"])
def test_cuda_gives_the_same_features(encoders, cache, name):
    items = ["the goal"] if name == "text" else [IMAGE]
    with nullcontext() if torch.cuda.is_available() else pretend_cuda():
        on_cuda = FrozenEncoder(str(encoders[0] / name), "cuda")(items)
    shutil.rmtree(cache)
    np.testing.assert_allclose(
        FrozenEncoder(str(encoders[0] / name), "cpu")(items), on_cuda, atol=1e-3
    )


def tiny(kind, folder):
    """Save an untrained model. Return it, and its own vector of pixels or of tokens."""
    import transformers as hf

    torch.manual_seed(0)
    vit = SMALL | {"image_size": 32, "patch_size": 8, "intermediate_size": 16}
    words = {"vocab_size": len(WORDS)}
    model, own = {
        "swin": lambda: (
            hf.SwinModel(
                hf.SwinConfig(image_size=32, embed_dim=8, depths=[1], num_heads=[2], window_size=4)
            ),
            lambda x: model(x).pooler_output,
        ),
        "vit": lambda: (
            hf.ViTForImageClassification(hf.ViTConfig(**vit)),
            lambda x: model.vit(x).last_hidden_state[:, 0],
        ),
        "mae": lambda: (
            hf.ViTMAEModel(hf.ViTMAEConfig(**vit)),
            lambda x: hf.ViTMAEModel.from_pretrained(folder, mask_ratio=0.0)(x)[0][:, 0],
        ),
        "clip": lambda: (
            hf.CLIPModel(hf.CLIPConfig(text_config=SMALL | words, vision_config=vit)),
            lambda x: model(torch.tensor([[1, 2]]), x).image_embeds,
        ),
        "t5": lambda: (
            hf.T5EncoderModel(hf.T5Config(**words, d_model=16, d_kv=4, d_ff=8, num_layers=1)),
            lambda x: model(x).last_hidden_state.mean(1),
        ),
        "bert": lambda: (
            hf.BertModel(hf.BertConfig(**words, **SMALL, intermediate_size=16)),
            lambda x: model(x).last_hidden_state[:, 0],
        ),
    }[kind]()
    model.eval().save_pretrained(folder)
    if kind in ("t5", "bert"):
        (folder / "vocab.txt").write_text("\n".join(WORDS))
        settings = {
            "tokenizer_class": "BertTokenizer",
            "model_input_names": ["input_ids", "attention_mask"],
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return lambda inputs: torch.nn.functional.normalize(own(inputs)).detach()


@pytest.mark.parametrize("kind", ["swin", "vit", "mae", "clip"])
def test_images_are_pooled_in_the_models_own_way_and_alike_each_time(tmp_path, cache, seen, kind):
    own, found = tiny(kind, tmp_path / kind), []
    for _ in range(2):
        frozen = FrozenEncoder(str(tmp_path / kind), "cpu")
        frozen.suit_images(ImageEncoder(column="image", shape=IMAGE.shape), None)
        found.append(frozen([IMAGE]))
        shutil.rmtree(cache)
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], own(seen[-1][None]), atol=1e-3)


@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_texts_are_pooled_in_the_models_own_way(tmp_path, kind):
    own = tiny(kind, folder := tmp_path / kind)
    if kind == "bert":
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    found = FrozenEncoder(str(folder), "cpu")(["the goal", "oven oven oven"])
    np.testing.assert_allclose(found[:1], own(torch.tensor([[2, 9, 5, 3]])), atol=1e-3)


@pytest.mark.slow
def test_a_model_from_before_own_pooling_predicts_as_it_was_trained(audit, stripes, tmp_path):
    tiny("swin", tmp_path / "swin")
    plain, own = (
        audit(stripes, f"model.backbone={tmp_path / 'swin'}", f"model.pooling={pooling}")
        for pooling in ("plain", "own")
    )
    assert plain["model_sha256"] != own["model_sha256"]
    expected = fedsift.load(plain["out"]).predict_proba(stripes)
    spec = json.loads((path := Path(plain["out"], "model.json")).read_text())
    del spec["backbone"]["pooling"], spec["backbone"]["settings_sha256"]
    path.write_text(json.dumps(spec))
    assert fedsift.load(plain["out"]).predict_proba(stripes).equals(expected)


@pytest.mark.slow
def test_a_tokenizer_is_needed_and_counts_as_part_of_the_encoder(encoders, tmp_path, cache):
    folder = shutil.copytree(encoders[0] / "text", tmp_path / "text")
    before = FrozenEncoder(str(folder), "cpu")
    vectors = before(["goal", "oven"])

    (folder / "vocab.txt").write_text("\n".join(WORDS[:5] + WORDS[:4:-1]))
    after = FrozenEncoder(str(folder), "cpu")
    assert not np.allclose(after(["goal", "oven"]), vectors)
    assert after.difference(before.spec) == "tokenizer or settings"
    (folder / "vocab.txt").unlink()
    with pytest.raises(fedsift.InputError, match="has no tokenizer"):
        FrozenEncoder(str(folder), "cpu")
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(fedsift.InputError, match=r"cannot serve as an encoder"):
        FrozenEncoder(str(folder), "cpu")(["goal"])


@pytest.mark.slow
def test_an_encoder_that_would_be_partly_random_is_refused(encoders, tmp_path, monkeypatch):
    folder = shutil.copytree(encoders[0] / "dino", tmp_path / "dino")
    weights = load_file(folder / "model.safetensors")
    del weights["layernorm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(fedsift.InputError, match=r"its weights lack layernorm\.weight"):
        FrozenEncoder(str(folder), "cpu")([IMAGE])
    monkeypatch.setattr(ImageNetwork, "forward", lambda network, pixels: torch.rand(1, 4))
    with pytest.raises(fedsift.InputError, match="the same on each call"):
        FrozenEncoder(str(encoders[0] / "dino"), "cpu")([IMAGE])
