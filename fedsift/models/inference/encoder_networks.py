"""A frozen encoder's network from timm or Transformers, with its way to one vector for each item.

Whatever would give vectors that look right and are not raises `ValueError`.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsift.core.errors import some

MAX_TOKENS = 256
POOLING_FILE = "1_Pooling/config.json"  # of Sentence Transformers


class ImageNetwork(nn.Module):
    def __init__(self, folder: Path, config: dict[str, Any], own_pooling: bool) -> None:
        super().__init__()
        self._own = own_pooling
        if "architecture" in config:
            import timm

            self.model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0)
            return
        whole, missing = _loaded(folder, **{"mask_ratio": 0.0} if "mask_ratio" in config else {})
        self.model = getattr(whole, "vision_model", whole)
        self.projection = getattr(whole, "visual_projection", nn.Identity())  # CLIP's
        detects = own_pooling and whole.config.is_encoder_decoder  # its outputs are for objects
        if getattr(self.model, "main_input_name", "pixel_values") != "pixel_values" or detects:
            raise ValueError(f"a {whole.config.model_type} is no encoder of images or of text")
        _refuse_missing(whole, missing, self.model, self.projection)
        # ViT's pooler is BERT's, which its classifiers leave out.
        self._pools = not hasattr(getattr(self.model, "pooler", None), "dense")
        names = [name for name, _ in self.model.named_parameters()]
        self._has_class_token = any(n.endswith(("cls_token", "class_embedding")) for n in names)

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.model(pixels, **self._in_order(pixels))
        if isinstance(outputs, Tensor):
            return outputs
        states: Tensor = outputs.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        if self._own and self._pools and (pooled := outputs.get("pooler_output")) is not None:
            return torch.as_tensor(self.projection(pooled))
        return states.mean(1) if self._own and not self._has_class_token else states[:, 0]

    def _in_order(self, pixels: Tensor) -> dict[str, Tensor]:
        """A masked autoencoder sorts its patches by noise, even where it hides none."""
        if not hasattr(config := getattr(self.model, "config", None), "mask_ratio"):
            return {}
        patches = (pixels.shape[-1] // config.patch_size) ** 2  # type: ignore[union-attr]
        return {"noise": torch.arange(patches, device=pixels.device).expand(len(pixels), -1)}


class TextNetwork(nn.Module):
    def __init__(self, folder: Path, own_pooling: bool) -> None:
        import transformers

        super().__init__()
        whole, missing = _loaded(folder)
        halved = own_pooling and hasattr(whole, "decoder")  # as T5 is
        self.model = whole.get_encoder() if halved else whole
        if self.model.main_input_name != "input_ids":
            raise ValueError(f"a {whole.config.model_type} is no encoder of images or of text")
        _refuse_missing(whole, missing, self.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        files = list(tokenizer.vocab_files_names.values())
        if files and not any((folder / name).exists() for name in [*files, "tokenizer.json"]):
            raise ValueError(f"its tokenizer has no vocabulary. Add {' or '.join(files)}")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self._tokenizer, self._mode = tokenizer, _stated_pooling(folder) if own_pooling else "mean"

    def forward(self, texts: list[str]) -> Tensor:
        options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS}
        device = next(self.parameters()).device
        given = self._tokenizer(texts, return_tensors="pt", **options)
        tokens = {name: tensor.to(device) for name, tensor in given.items()}
        states, used = self.model(**tokens).last_hidden_state, tokens["attention_mask"]
        if self._mode != "mean":
            places = used.cumsum(1)
            used = used * (places == (1 if self._mode == "cls" else places[:, -1:]))
        return torch.einsum("ntd,nt->nd", states, used.to(states))


def _loaded(folder: Path, **changes: Any) -> tuple[Any, list[str]]:
    """Also return the weights that the file lacks, which Transformers fills at random."""
    import transformers

    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it would list the weights of any unused head
    safely = {"use_safetensors": True, "trust_remote_code": False}
    try:
        model, report = transformers.AutoModel.from_pretrained(
            folder, output_loading_info=True, **safely, **changes
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    return model, sorted(report["missing_keys"])


def _refuse_missing(whole: nn.Module, missing: list[str], *used: nn.Module) -> None:
    needed = {id(weight) for part in used for weight in part.parameters()}
    weights = dict(whole.named_parameters())
    missing = [name for name in missing if "pooler.dense" not in name and "mask_token" not in name]
    if lacking := [name for name in missing if id(weights.get(name)) in needed]:
        raise ValueError(f"its weights lack {some(lacking, 3)}")


def _stated_pooling(folder: Path) -> str:
    if not (path := folder / POOLING_FILE).exists():
        return "mean"
    stated = json.loads(path.read_bytes())
    chosen = [name for name, on in stated.items() if name.startswith("pooling_mode_") and on]
    mode = str(stated.get("pooling_mode") or " and ".join(chosen)).replace("pooling_mode_", "")
    known = {"cls_token": "cls", "mean_tokens": "mean", "mean_sqrt_len_tokens": "mean"}
    if (mode := known.get(mode, mode)) not in ("cls", "mean", "lasttoken"):
        raise ValueError(f"it pools by {mode}. model.pooling=plain would take the mean")
    return mode
