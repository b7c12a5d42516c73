"""FrozenEncoder pretrained encoders, which turn images or texts into vectors once."""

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
from fedsift.data.array_types import Features
from fedsift.data.columns.encoders import Encoder, ImageEncoder
from fedsift.data.images.decoding import Picture, open_picture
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
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "merges.txt", "*.model", "*_tokens*.json")
_SETTINGS_FILES = ("config.json", "preprocessor_config.json", POOLING_FILE, *_TOKENIZER_FILES)
_CHUNK_SIZE = 128  # items between two writes to the cache
_BATCH_SIZE = 16

# The types of Hugging Face model that take images of any size. A timm model names no type.
_RESIZABLE_TYPES = (None, "dinov2", "resnet", "convnext")
_USUAL_RESOLUTION = 224
_MIN_DEFAULT_RESOLUTION = 128
_MAX_DEFAULT_UPSCALING = 4

Item = str | Picture
Progress = Callable[[int, int], None]
"""Takes the number of items that are done, and their total."""


class FrozenEncoder:
    """A pretrained network that turns images or texts into vectors of unit length.

    Call it with a list of items. Their vectors are cached on disk, in half precision.

    Args:
        name: A key of `SHORT_NAMES`, a model on Hugging Face, or the absolute path of a folder.
        device: Where the network runs.
        revision: The revision on Hugging Face.
        precision: ``mixed`` runs the network in bfloat16.
        pooling: How the network's outputs become one vector, as in ``model.pooling``.

    Attributes:
        for_images: Whether it takes images. Otherwise it takes texts.
        resolution: The side to which images are scaled. `suit_images` sets it.
        progress: Is called after each chunk of items. `expect` sets the total.
    """

    def __init__(
        self,
        name: str,
        device: str,
        revision: str | None = None,
        precision: str = "full",
        pooling: Pooling = "own",
    ) -> None:
        is_local = Path(name).is_absolute()
        self.name = name if is_local else SHORT_NAMES.get(name.casefold(), name)
        if not is_local and "/" not in self.name:
            raise InputError(
                f"{_KEY}: {name!r} is no folder, and lacks the owner/ of a Hugging Face model. "
                + nearest(name, SHORT_NAMES)
            )
        self._folder = Path(name) if is_local else fetch_model(self.name, _KEY, revision)
        self._revision = None if is_local else self._folder.name
        self._device = device
        self._mixed = precision == "mixed"
        self.pooling = pooling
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
        if not self.for_images:
            self._require_tokenizer(name, is_local)
        digests = [_digest(path.read_bytes(), False) for path in self._files(_SETTINGS_FILES)]
        self._settings_sha256 = hashlib.sha256(b"".join(digests)).hexdigest()
        self.resolution: int | None = None
        self.progress: Progress = lambda done, total: None
        self.expect(0)

    @classmethod
    def of(cls, config: Config, progress: Progress = lambda done, total: None) -> Self | None:
        """Return the encoder that ``model.backbone`` names, or None if it is not set."""
        name = config.model.backbone
        if not name:
            return None
        frozen = cls(name, config.device, None, config.precision, config.model.pooling)
        frozen.progress = progress
        return frozen

    def difference(self, spec: BackboneSpec) -> str:
        """Name the part of this encoder that differs from a stored model's, or return ""."""
        if spec.sha256 != self._sha256:
            return "weights"
        same = spec.settings_sha256 in (None, self._settings_sha256)
        return "" if same else "tokenizer or settings"

    def expect(self, total: int) -> None:
        """Start counting progress towards this many items."""
        self._done = 0
        self._total = total

    def suit_images(self, encoder: Encoder, wanted: int | None) -> None:
        """Set `resolution` for an encoder's images. Small ones get less, which is faster.

        Args:
            encoder: How the rows are read. Nothing happens unless they are images.
            wanted: ``model.resolution``, if it is set. It is rounded down to whole patches.
        """
        if not isinstance(encoder, ImageEncoder):
            return
        if not self.for_images:
            raise InputError(f"{_KEY}={self.name} is for text, but the data is images.")
        config = self._config | (self._config.get("vision_config") or {})  # CLIP nests its settings
        pretraining = config.get("pretrained_cfg", {})
        native = pretraining.get("input_size", [_USUAL_RESOLUTION])[-1]

        resolution = wanted
        has_fixed_size = pretraining.get("fixed_input_size")
        if not resolution and (has_fixed_size or config.get("model_type") not in _RESIZABLE_TYPES):
            resolution = config.get("image_size", native)
        if not resolution:
            upscaled = _MAX_DEFAULT_UPSCALING * min(encoder.shape[1:])
            resolution = min(max(upscaled, _MIN_DEFAULT_RESOLUTION), native)
        patch_size = config.get("patch_size", 1)
        self.resolution = max(1, resolution // patch_size) * patch_size

    @property
    def spec(self) -> BackboneSpec:
        """The description of this encoder that model.json stores."""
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
        """The length of a vector, from encoding a sample.

        The encoder is first tested on that sample. Its vector is cached only if the test passes,
        so that later runs can skip the test.
        """
        sample: Item = np.eye(8, dtype=np.uint8)[None] * 255 if self.for_images else "a sample"
        try:
            if not self._cache.get([_digest(sample, self.for_images)]):
                (first,) = self._forward_each([[sample]])
                (second,) = self._forward_each([[sample]])
                if not (first.ndim == 2 and torch.allclose(first, second, atol=1e-4)):
                    raise ValueError("it does not give one vector that is the same on each call")
            return len(self._vectors([sample])[0])
        except Exception as error:  # whatever the model's own code raises
            reason = first_line(error).rstrip(".")
            raise InputError(f"{_KEY}: {self.name} cannot serve as an encoder: {reason}.") from None

    def __call__(self, items: Sequence[Item]) -> Features:
        """Return the n × `width` vectors of n images or texts."""
        features = np.empty((len(items), self.width), np.float32)
        for start in range(0, len(items), _CHUNK_SIZE):
            chunk = items[start : start + _CHUNK_SIZE]
            features[start : start + _CHUNK_SIZE] = self._vectors(chunk)
            self._done += len(chunk)
            self.progress(self._done, self._total)
        return features

    def _require_tokenizer(self, name: str, is_local: bool) -> None:
        if not is_local and not self._files(_TOKENIZER_FILES):
            # Another program may have downloaded only a part of the model.
            fetch_model(self.name, _KEY, self._revision, anew=True)
        if not self._files(_TOKENIZER_FILES):
            raise InputError(
                f"{_KEY}: {name} has no tokenizer, without which every word is unknown. "
                "Add its files, such as tokenizer.json and tokenizer_config.json."
            )

    def _vectors(self, items: Sequence[Item]) -> list[Features]:
        """Return each item's vector. Only those that the cache lacks are computed."""
        keys = [_digest(item, self.for_images) for item in items]
        cached = self._cache.get(keys)
        missing = {key: item for key, item in zip(keys, items, strict=True) if key not in cached}
        order = list(missing)
        if not self.for_images:  # texts of like length waste the least on padding
            order.sort(key=lambda key: len(str(missing[key])))

        batches = [
            order[start : start + _BATCH_SIZE] for start in range(0, len(order), _BATCH_SIZE)
        ]
        outputs = self._forward_each([[missing[key] for key in batch] for batch in batches])
        computed: dict[bytes, Vector] = {}
        for batch, vectors in zip(batches, outputs, strict=True):
            computed.update(zip(batch, vectors.half().numpy(), strict=True))
        self._cache.put(computed)
        by_key = cached | computed
        return [by_key[key] for key in keys]

    @cached_property
    def _cache(self) -> FeatureCache:
        identity = self.spec.model_dump_json(exclude={"name", "revision"}) + str(self._mixed)
        return FeatureCache(hashlib.sha256(identity.encode()).hexdigest()[:32])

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
        """Scale, crop and normalise n images, into n × 3 × side × side."""
        side = self.resolution or _USUAL_RESOLUTION
        images = (open_picture(item, side).convert("RGB") for item in items)
        fitted = [ImageOps.fit(image, (side, side), Image.Resampling.BICUBIC) for image in images]
        mean, deviation = self._colours
        scaled = (torch.from_numpy(np.array(fitted)) / 255 - mean) / deviation
        return torch.permute(scaled, (0, 3, 1, 2)).to(self._device)

    @cached_property
    def _colours(self) -> Tensor:
        """The channels' means and deviations that the model was trained with."""
        settings = self._config.get("pretrained_cfg", {})
        path = self._folder / "preprocessor_config.json"
        if path.exists():
            stored = json.loads(path.read_bytes())
            settings = {name: stored.get(f"image_{name}") for name in IMAGENET}
        return torch.tensor([settings.get(name) or usual for name, usual in IMAGENET.items()])

    @cached_property
    def _network(self) -> nn.Module:
        """The network. It is loaded only for an item that is not cached, as that takes seconds."""
        native_pooling = self.pooling == "own"
        network: nn.Module
        if self.for_images:
            network = ImageNetwork(self._folder, self._config, native_pooling)
        else:
            network = TextNetwork(self._folder, native_pooling)
        return network.float().eval().to(self._device)

    def _files(self, patterns: Sequence[str]) -> list[Path]:
        paths = {path for pattern in patterns for path in self._folder.glob(pattern)}
        return sorted(filter(Path.is_file, paths))


def _digest(item: Item, is_image: bool) -> bytes:
    """Hash an item's content. A string is a file's path if ``is_image``, and otherwise a text."""
    if isinstance(item, np.ndarray):
        item = str(item.shape).encode() + item.tobytes()
    elif not isinstance(item, bytes):
        item = Path(item).read_bytes() if is_image else item.encode()
    return hashlib.sha256(item).digest()
