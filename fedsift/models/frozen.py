"""Frozen pretrained encoders, which turn images or texts into vectors once."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fedsift.config.schema import Config
from fedsift.core.errors import InputError, nearest
from fedsift.data.encoders import Encoder, ImageEncoder
from fedsift.data.images import Picture, open_picture
from fedsift.data.site_data import Features
from fedsift.models.backbones import IMAGENET
from fedsift.models.feature_cache import FeatureCache, Vector
from fedsift.models.pretrained import WEIGHTS, fetch
from fedsift.models.spec import BackboneSpec

SHORT_NAMES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "dinov2-small": "facebook/dinov2-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
MAX_TOKENS = 256

_KEY = "model.backbone"
_CHUNK = 128  # items between two writes to the cache
_BATCH = 16

Item = str | Picture
Progress = Callable[[int, int], None]
"""Takes the number of items that are done, and their total."""


class Frozen:
    """Call it with images or with texts, as `for_images` says, to get vectors of unit length."""

    def __init__(
        self, name: str, device: str, revision: str | None = None, precision: str = "full"
    ) -> None:
        local = Path(name).is_absolute()
        self.name = name if local else SHORT_NAMES.get(name.casefold(), name)
        if not local and "/" not in self.name:
            raise InputError(
                f"{_KEY}: {name!r} is no folder, and lacks the owner/ of a Hugging Face model. "
                + nearest(name, SHORT_NAMES)
            )
        self._folder = Path(name) if local else fetch(self.name, _KEY, revision)
        self._revision = None if local else self._folder.name
        self._device, self._mixed = device, precision == "mixed"
        try:
            self._config = json.loads((self._folder / "config.json").read_bytes())
            with (self._folder / WEIGHTS).open("rb") as file:
                self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        except (OSError, ValueError) as error:
            raise InputError(f"{_KEY}: {name} needs config.json and {WEIGHTS} ({error}).") from None
        self.for_images = "vocab_size" not in self._config
        self.resolution: int | None = None
        self.progress: Progress = lambda done, total: None
        self.expect(0)

    @classmethod
    def of(cls, config: Config, progress: Progress = lambda done, total: None) -> Self | None:
        if not (name := config.model.backbone):
            return None
        frozen = cls(name, config.device, precision=config.precision)
        frozen.progress = progress
        return frozen

    def expect(self, total: int) -> None:
        """Report the progress on this many items."""
        self._done, self._total = 0, total

    def suit_images(self, encoder: Encoder, wanted: int | None) -> None:
        """Choose the resolution for an encoder's images. Small ones get less, which is faster."""
        if not isinstance(encoder, ImageEncoder):
            return
        if not self.for_images:
            raise InputError(f"{_KEY}={self.name} is for text, but the data is images.")
        side = min(encoder.shape[1:])
        trained_with = self._config.get("pretrained_cfg", {})
        native = trained_with.get("input_size", [224])[-1]
        patch = self._config.get("patch_size", 1)
        fixed = trained_with.get("fixed_input_size")
        if fixed or self._config.get("model_type") not in (None, "dinov2", "resnet", "convnext"):
            wanted = wanted or self._config.get("image_size", native)
        self.resolution = max(1, (wanted or min(max(4 * side, 128), native)) // patch) * patch

    @property
    def spec(self) -> BackboneSpec:
        return BackboneSpec(
            name=self.name, revision=self._revision, sha256=self.sha256, resolution=self.resolution
        )

    @cached_property
    def width(self) -> int:
        blank: Item = np.zeros((1, 8, 8), np.uint8) if self.for_images else ""
        try:
            return len(self._vectors([blank])[0])
        except Exception as error:  # whatever the model's own code raises
            reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise InputError(f"{_KEY}: {self.name} cannot serve as an encoder: {reason}") from None

    def __call__(self, items: Sequence[Item]) -> Features:
        features = np.empty((len(items), self.width), np.float32)
        for start in range(0, len(items), _CHUNK):
            features[start : start + _CHUNK] = self._vectors(items[start : start + _CHUNK])
            self._done += min(_CHUNK, len(items) - start)
            self.progress(self._done, self._total)
        return features

    def _vectors(self, items: Sequence[Item]) -> list[Features]:
        keys = [_digest(item, self.for_images) for item in items]
        found = self._cache.get(keys)
        lacking = {key: item for key, item in zip(keys, items, strict=True) if key not in found}
        # Texts of like length waste the least on padding.
        order = sorted(lacking, key=lambda key: 0 if self.for_images else len(str(lacking[key])))
        made: dict[bytes, Vector] = {}
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            with torch.inference_mode(), torch.autocast(self._device, torch.bfloat16, self._mixed):
                outputs = self._forward([lacking[key] for key in batch])
            vectors = torch.nn.functional.normalize(outputs.float()).half().cpu().numpy()
            made |= dict(zip(batch, vectors, strict=True))
        self._cache.put(made)
        found |= made
        return [found[key] for key in keys]

    @cached_property
    def _cache(self) -> FeatureCache:
        name = f"{self.sha256[:32]}-{self.resolution or 'text'}"
        return FeatureCache(f"{name}-mixed" if self._mixed else name)

    def _forward(self, items: list[Any]) -> Tensor:
        if not self.for_images:
            options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS}
            tokens = self._tokenizer(items, return_tensors="pt", **options).to(self._device)
            states, mask = self._model(**tokens).last_hidden_state, tokens["attention_mask"]
            return torch.einsum("ntd,nt->nd", states, mask.to(states))
        size = (self.resolution or 224,) * 2
        images = (open_picture(item, size[0]).convert("RGB") for item in items)
        fitted = [ImageOps.fit(image, size, Image.Resampling.BICUBIC) for image in images]
        mean, deviation = self._colours
        scaled = (torch.from_numpy(np.array(fitted)) / 255 - mean) / deviation
        outputs = self._model(scaled.permute(0, 3, 1, 2).to(self._device))
        if not isinstance(outputs, Tensor):
            states = outputs.last_hidden_state
            outputs = states.mean((2, 3)) if states.ndim == 4 else states[:, 0]
        return torch.as_tensor(outputs)

    @cached_property
    def _colours(self) -> Tensor:
        """The channels' means and deviations that the model was trained with."""
        settings = self._config.get("pretrained_cfg", {})
        if (path := self._folder / "preprocessor_config.json").exists():
            stored = json.loads(path.read_bytes())
            settings = {name: stored.get(f"image_{name}") for name in IMAGENET}
        return torch.tensor([settings.get(name) or usual for name, usual in IMAGENET.items()])

    @cached_property
    def _model(self) -> Any:
        """Loaded only when some item is not in the cache, as these imports take seconds."""
        if "architecture" in self._config:
            import timm

            model = timm.create_model(f"local-dir:{self._folder}", pretrained=True, num_classes=0)
        else:
            import transformers

            transformers.logging.disable_progress_bar()
            model = transformers.AutoModel.from_pretrained(
                self._folder, use_safetensors=True, trust_remote_code=False
            )
        return model.float().eval().to(self._device)

    @cached_property
    def _tokenizer(self) -> Any:
        import transformers

        return transformers.AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)


def _digest(item: Item, is_image: bool) -> bytes:
    if isinstance(item, np.ndarray):
        item = str(item.shape).encode() + item.tobytes()
    elif not isinstance(item, bytes):
        item = Path(item).read_bytes() if is_image else item.encode()
    return hashlib.sha256(item).digest()
