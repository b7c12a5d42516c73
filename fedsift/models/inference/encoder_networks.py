"""Load a frozen encoder's network from timm or Transformers, and pool it to one vector per item.

Both classes take ``native_pooling``, which is ``model.pooling=own``: the network is then pooled as
its authors did. Otherwise an image gets its first token, and a text the mean of its tokens.

A model that would give vectors that look right and are not raises `ValueError`.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from fedsift.core.errors import some

MAX_TOKENS = 256
POOLING_FILE = "1_Pooling/config.json"  # where Sentence Transformers states a model's pooling

# A mean over √length differs from the mean only by a factor, and vectors are normalised later.
_POOLING_ALIASES = {"cls_token": "cls", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean"}


class ImageNetwork(nn.Module):
    """A pretrained network from n × channels × height × width pixels to n × d vectors.

    Args:
        folder: The model's files.
        config: The content of its config.json.
        native_pooling: Whether to pool as the model's authors did.
    """

    def __init__(self, folder: Path, config: dict[str, Any], native_pooling: bool) -> None:
        super().__init__()
        self._native_pooling = native_pooling
        if "architecture" in config:  # Only timm's configs have this key.
            import timm

            self.model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0)
            return

        # A masked autoencoder must hide none of its patches.
        overrides = {"mask_ratio": 0.0} if "mask_ratio" in config else {}
        full_model, missing_weights = _load_transformer(folder, **overrides)
        # A model of images and text, such as CLIP, has a tower and a projection for the images.
        self.model = getattr(full_model, "vision_model", full_model)
        self.projection = getattr(full_model, "visual_projection", nn.Identity())

        takes_pixels = getattr(self.model, "main_input_name", "pixel_values") == "pixel_values"
        # A detector's outputs describe objects, and not the image.
        is_detector = native_pooling and full_model.config.is_encoder_decoder
        if not takes_pixels or is_detector:
            raise _not_an_encoder(full_model)
        _check_weights(full_model, missing_weights, self.model, self.projection)

        # ViT has BERT's dense pooler, which its classifiers leave out.
        self._has_usable_pooler = not hasattr(getattr(self.model, "pooler", None), "dense")
        self._has_class_token = any(
            name.endswith(("cls_token", "class_embedding"))
            for name, _ in self.model.named_parameters()
        )

    @override
    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.model(pixels, **self._patch_order(pixels))
        if isinstance(outputs, Tensor):  # timm has pooled it.
            return outputs
        states: Tensor = outputs.last_hidden_state
        if states.ndim == 4:  # the maps of a convolutional network
            return states.mean((2, 3))
        if not self._native_pooling:
            return states[:, 0]

        if self._has_usable_pooler:
            pooled = outputs.get("pooler_output")
            if pooled is not None:
                return torch.as_tensor(self.projection(pooled))
        return states[:, 0] if self._has_class_token else states.mean(1)

    def _patch_order(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the argument that keeps a masked autoencoder's patches in order, if it is one.

        Such a model sorts its patches by random noise, even where it hides none.
        """
        config: Any = getattr(self.model, "config", None)
        if not hasattr(config, "mask_ratio"):
            return {}
        patch_count = (pixels.shape[-1] // config.patch_size) ** 2
        ascending = torch.arange(patch_count, device=pixels.device)
        return {"noise": ascending.expand(len(pixels), -1)}


class TextNetwork(nn.Module):
    """A pretrained network from n texts to n × d vectors. It reads up to `MAX_TOKENS` of each.

    A vector is the sum of the pooled tokens, and not their mean, so the caller must normalise it.

    Args:
        folder: The files of the model and its tokenizer.
        native_pooling: Whether to pool as the model's authors did.
    """

    def __init__(self, folder: Path, native_pooling: bool) -> None:
        super().__init__()
        full_model, missing_weights = _load_transformer(folder)
        if native_pooling and hasattr(full_model, "decoder"):  # as T5 has
            self.model = full_model.get_encoder()
        else:
            self.model = full_model
        if self.model.main_input_name != "input_ids":
            raise _not_an_encoder(full_model)
        _check_weights(full_model, missing_weights, self.model)
        self._tokenizer = _load_tokenizer(folder)
        self._pooling = _read_pooling(folder) if native_pooling else "mean"

    @override
    def forward(self, texts: list[str]) -> Tensor:
        device = next(self.parameters()).device
        batch = self._tokenizer(
            texts, return_tensors="pt", padding=True, truncation=True, max_length=MAX_TOKENS
        )
        inputs = {name: tensor.to(device) for name, tensor in batch.items()}
        states = self.model(**inputs).last_hidden_state
        weights = self._token_weights(inputs["attention_mask"])
        return torch.einsum("ntd,nt->nd", states, weights.to(states))

    def _token_weights(self, attention_mask: Tensor) -> Tensor:
        """Return, n × tokens, 1 for each token that is pooled and 0 for the others."""
        if self._pooling == "mean":
            return attention_mask
        # Only real tokens are counted, as the padding may be on either side.
        positions = attention_mask.cumsum(1)
        pooled_position = 1 if self._pooling == "cls" else positions[:, -1:]
        return attention_mask * (positions == pooled_position)


def _not_an_encoder(model: Any) -> ValueError:
    return ValueError(f"a {model.config.model_type} is no encoder of images or of text")


def _load_transformer(folder: Path, **config_overrides: Any) -> tuple[Any, list[str]]:
    """Return a model, and the names of the weights that its file lacks.

    Transformers fills those at random. No code from the folder is run, and nothing is unpickled.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list the weights of any unused head.
    try:
        model, report = transformers.AutoModel.from_pretrained(
            folder,
            output_loading_info=True,
            use_safetensors=True,
            trust_remote_code=False,
            **config_overrides,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    return model, sorted(report["missing_keys"])


def _load_tokenizer(folder: Path) -> Any:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    vocabulary_files = list(tokenizer.vocab_files_names.values())
    has_vocabulary = any((folder / name).exists() for name in [*vocabulary_files, "tokenizer.json"])
    if vocabulary_files and not has_vocabulary:
        raise ValueError(f"its tokenizer has no vocabulary. Add {' or '.join(vocabulary_files)}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def _check_weights(full_model: nn.Module, missing: list[str], *used_parts: nn.Module) -> None:
    """Refuse a model if a weight that the vectors depend on is among the ``missing``."""
    used_ids = {id(weight) for part in used_parts for weight in part.parameters()}
    weights = dict(full_model.named_parameters())
    lacking = []
    for name in missing:
        has_no_effect = "pooler.dense" in name or "mask_token" in name
        if not has_no_effect and id(weights.get(name)) in used_ids:
            lacking.append(name)
    if lacking:
        raise ValueError(f"its weights lack {some(lacking, 3)}")


def _read_pooling(folder: Path) -> str:
    """Return "cls", "mean" or "lasttoken", as a text model's files state. By default, "mean"."""
    path = folder / POOLING_FILE
    if not path.exists():
        return "mean"
    # The file names its mode, or has a flag for each.
    config = json.loads(path.read_bytes())
    flags = [name for name, is_set in config.items() if name.startswith("pooling_mode_") and is_set]
    mode = str(config.get("pooling_mode") or " and ".join(flags)).replace("pooling_mode_", "")
    mode = _POOLING_ALIASES.get(mode, mode)
    if mode not in ("cls", "mean", "lasttoken"):
        raise ValueError(f"it pools by {mode}. model.pooling=plain would take the mean")
    return mode
