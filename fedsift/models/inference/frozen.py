"""Frozen pretrained encoders, which turn images or texts into vectors once."""

import hashlib
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from fedsift.config.kinds import Pooling
from fedsift.config.schema import Config
from fedsift.core.errors import InputError, first_line, nearest
from fedsift.data.columns.encoders import Encoder, ImageEncoder
from fedsift.data.images.decoding import Picture, open_picture
from fedsift.data.site_data import Features
from fedsift.models.device import repeatable
from fedsift.models.inference.encoder_networks import POOLING_FILE, ImageNetwork, TextNetwork
from fedsift.models.inference.feature_cache import FeatureCache, Vector
from fedsift.models.networks.backbones import IMAGENET
from fedsift.models.networks.pretrained import WEIGHTS_FILE, fetch_model
from fedsift.models.pinning import allowed_threads
from fedsift.models.spec import BackboneSpec

SHORT_NAMES = {
    "resnet18": "timm/resnet18.a1_in1k",
    "dinov2-small": "facebook/dinov2-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}

_KEY = "model.backbone"
_TOKENIZER = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*_tokens*.json")
_SETTINGS = ("config.json", "preprocessor_config.json", POOLING_FILE, *_TOKENIZER)
_CHUNK = 128  # items between two writes to the cache
_BATCH = 16

Item = str | Picture
Progress = Callable[[int, int], None]
"""Takes the number of items that are done, and their total."""


class Frozen:
    """Call it with images or with texts, as `for_images` says, to get vectors of unit length."""

    def __init__(
        self,
        name: str,
        device: str,
        revision: str | None = None,
        precision: str = "full",
        pooling: Pooling = "own",
    ) -> None:
        local = Path(name).is_absolute()
        self.name = name if local else SHORT_NAMES.get(name.casefold(), name)
        if not local and "/" not in self.name:
            raise InputError(
                f"{_KEY}: {name!r} is no folder, and lacks the owner/ of a Hugging Face model. "
                + nearest(name, SHORT_NAMES)
            )
        self._folder = Path(name) if local else fetch_model(self.name, _KEY, revision)
        self._revision = None if local else self._folder.name
        self._device, self._mixed, self.pooling = device, precision == "mixed", pooling
        self._has_run = False
        try:
            self._config = json.loads((self._folder / "config.json").read_bytes())
            with (self._folder / WEIGHTS_FILE).open("rb") as file:
                self._sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        except (OSError, ValueError) as error:
            raise InputError(
                f"{_KEY}: {name} needs config.json and {WEIGHTS_FILE} ({error})."
            ) from None
        self.for_images = "vocab_size" not in self._config
        if not (self.for_images or local or self._files(_TOKENIZER)):
            fetch_model(
                self.name, _KEY, self._revision, anew=True
            )  # another program took only a part
        if not (self.for_images or self._files(_TOKENIZER)):
            raise InputError(
                f"{_KEY}: {name} has no tokenizer, without which every word is unknown. "
                "Add its files, such as tokenizer.json and tokenizer_config.json."
            )
        settings = b"".join(_digest(path.read_bytes(), False) for path in self._files(_SETTINGS))
        self._settings_sha256 = hashlib.sha256(settings).hexdigest()
        self.resolution: int | None = None
        self.progress: Progress = lambda done, total: None
        self.expect(0)

    @classmethod
    def of(cls, config: Config, progress: Progress = lambda done, total: None) -> Self | None:
        if not (name := config.model.backbone):
            return None
        frozen = cls(name, config.device, None, config.precision, config.model.pooling)
        frozen.progress = progress
        return frozen

    def difference(self, spec: BackboneSpec) -> str:
        """Name what is not as it was for a model."""
        if spec.sha256 != self._sha256:
            return "weights"
        same = spec.settings_sha256 in (None, self._settings_sha256)
        return "" if same else "tokenizer or settings"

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
        config = self._config | (self._config.get("vision_config") or {})  # as CLIP has
        trained_with = config.get("pretrained_cfg", {})
        native = trained_with.get("input_size", [224])[-1]
        patch = config.get("patch_size", 1)
        fixed = trained_with.get("fixed_input_size")
        if fixed or config.get("model_type") not in (None, "dinov2", "resnet", "convnext"):
            wanted = wanted or config.get("image_size", native)
        self.resolution = max(1, (wanted or min(max(4 * side, 128), native)) // patch) * patch

    @property
    def spec(self) -> BackboneSpec:
        return BackboneSpec(
            name=self.name,
            revision=self._revision,
            sha256=self._sha256,
            resolution=self.resolution,
            pooling=self.pooling,
            settings_sha256=self._settings_sha256,
        )

    @cached_property
    def width(self) -> int:
        """An encoder is tried once. Only if it passes does the sample's vector get cached."""
        sample: Item = np.eye(8, dtype=np.uint8)[None] * 255 if self.for_images else "a sample"
        try:
            if not self._cache.get([_digest(sample, self.for_images)]):
                first, second = (self._forward_each([[sample]])[0] for _ in range(2))
                if not (first.ndim == 2 and torch.allclose(first, second, atol=1e-4)):
                    raise ValueError("it does not give one vector that is the same on each call")
            return len(self._vectors([sample])[0])
        except Exception as error:  # whatever the model's own code raises
            reason = first_line(error).rstrip(".")
            raise InputError(f"{_KEY}: {self.name} cannot serve as an encoder: {reason}.") from None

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
        batches = [order[start : start + _BATCH] for start in range(0, len(order), _BATCH)]
        outputs = self._forward_each([[lacking[key] for key in batch] for batch in batches])
        for batch, vectors in zip(batches, outputs, strict=True):
            made |= dict(zip(batch, vectors.half().numpy(), strict=True))
        self._cache.put(made)
        found |= made
        return [found[key] for key in keys]

    @cached_property
    def _cache(self) -> FeatureCache:
        made_by = self.spec.model_dump_json(exclude={"name", "revision"}) + str(self._mixed)
        return FeatureCache(hashlib.sha256(made_by.encode()).hexdigest()[:32])

    def _forward_each(self, batches: list[list[Any]]) -> list[Tensor]:
        """Encode several batches. Threads take whole ones, so their number changes no bit."""
        inputs = [self._pixels(batch) if self.for_images else batch for batch in batches]
        threads = min(allowed_threads(), len(batches)) if self._device == "cpu" else 1
        if threads < 2:
            return [self._forward(batch) for batch in inputs]
        outputs = []
        if not self._has_run:  # the first call loads the network and sets up its tokenizer
            outputs.append(self._forward(inputs.pop(0)))
        with ThreadPoolExecutor(threads, "encode") as pool:
            return outputs + list(pool.map(self._forward, inputs))

    def _forward(self, inputs: Tensor | list[Any]) -> Tensor:
        """Return a vector for each text, or for each image that `_pixels` has prepared."""
        with repeatable(self._device):
            network = self._network
            with torch.inference_mode(), torch.autocast(self._device, torch.bfloat16, self._mixed):
                vectors = nn.functional.normalize(network(inputs).float()).cpu()
        self._has_run = True
        return vectors

    def _pixels(self, items: list[Picture]) -> Tensor:
        size = (self.resolution or 224,) * 2
        images = (open_picture(item, size[0]).convert("RGB") for item in items)
        fitted = [ImageOps.fit(image, size, Image.Resampling.BICUBIC) for image in images]
        mean, deviation = self._colours
        scaled = (torch.from_numpy(np.array(fitted)) / 255 - mean) / deviation
        return torch.permute(scaled, (0, 3, 1, 2)).to(self._device)

    @cached_property
    def _colours(self) -> Tensor:
        """The channels' means and deviations that the model was trained with."""
        settings = self._config.get("pretrained_cfg", {})
        if (path := self._folder / "preprocessor_config.json").exists():
            stored = json.loads(path.read_bytes())
            settings = {name: stored.get(f"image_{name}") for name in IMAGENET}
        return torch.tensor([settings.get(name) or usual for name, usual in IMAGENET.items()])

    @cached_property
    def _network(self) -> nn.Module:
        """Loaded only when some item is not in the cache, as its imports take seconds."""
        own = self.pooling == "own"
        if self.for_images:
            return ImageNetwork(self._folder, self._config, own).float().eval().to(self._device)
        return TextNetwork(self._folder, own).float().eval().to(self._device)

    def _files(self, patterns: Sequence[str]) -> list[Path]:
        found = {path for pattern in patterns for path in self._folder.glob(pattern)}
        return sorted(filter(Path.is_file, found))


def _digest(item: Item, is_image: bool) -> bytes:
    if isinstance(item, np.ndarray):
        item = str(item.shape).encode() + item.tobytes()
    elif not isinstance(item, bytes):
        item = Path(item).read_bytes() if is_image else item.encode()
    return hashlib.sha256(item).digest()
