"""Every key, with its type, range and meaning. ``None`` means: chosen to suit the run."""

import json
import os
from pathlib import PurePath
from statistics import fmean
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SerializeAsAny

from fedsift.config.kinds import Pooling, Scaling
from fedsift.config.own_code import is_reference

IN_MEMORY = "memory:"  # starts the path of a table that came from Python
GRAPH_IN_MEMORY = "memory:graph.npz"  # arrays from Python, as such a file would hold them
AT_SITES = "sites:"  # starts a path that each deployed site has for itself


def key_of(field: str) -> str:
    """Return how a field's name is spelled as a key."""
    return field.replace("_", "-")


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip(" '\"") for name in value.strip("[]").split(",") if name.strip()]
    return [value] if isinstance(value, int) else value


def _paired(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [pair.rpartition(":") for pair in _listed(value)]
    if not all(first for first, _, _ in pairs):
        raise ValueError("expected pairs such as a:b, separated by commas")
    return {first.strip(): second.strip() for first, _, second in pairs}


def _one_or_more(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    if not value or not all(isinstance(item, str | os.PathLike) for item in value):
        raise ValueError("expected one or more paths")
    return os.fspath(value[0]) if len(value) == 1 else tuple(map(os.fspath, value))


def _codec(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise ValueError("expected an encoding such as cp1250 or shift-jis") from None
    return name


Paths = Annotated[str | tuple[str, ...], BeforeValidator(_one_or_more)]


def listed(paths: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (paths,) if isinstance(paths, str) else paths or ()


class Section(BaseModel):
    """A group of keys. The docstring under a field is its line in ``fedsift list``."""

    model_config = ConfigDict(
        alias_generator=key_of,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,  # a run builds only the sections that it uses
        extra="forbid",
        frozen=True,
        populate_by_name=True,
        use_attribute_docstrings=True,
    )


class DataSettings(Section):
    name: str | None = None
    """A built-in data set; digits unless data.path is set."""
    path: Paths | None = None
    """Your training rows: a file, folder or glob, or a list. With data.name, that set's folder."""
    test: Paths | None = None
    """Your test rows: a file, folder or glob."""
    test_fraction: float = Field(0.2, ge=0, lt=1)
    """The share of rows held out when there are no test rows."""
    validation_fraction: float = Field(0.0, ge=0, lt=1)
    """For tuning: score on this share of the training rows, and leave the test rows unused."""
    split: int | None = Field(None, ge=0)
    """Which of a file's own train/test splits to use, from 0; the first, if it has any."""
    label: str | None = None
    """The column to train on: a name, or a number from 1. For images, top is the top folder."""
    true_label: str | None = None
    """A column with the truth, used for scoring only."""
    site: str | None = None
    """The column that names each row's site."""
    id: str | None = None
    """The column that names each row, by which decisions find it; else its cells do."""
    group: str | None = None
    """The column whose rows belong together, such as a patient's visits."""
    missing: Annotated[tuple[str, ...] | None, BeforeValidator(_listed)] = None
    """The labels that mean no label, separated by commas, or []; by default NA, ? and the like."""
    candidates: str | None = None
    """Says that exactly one of a row's labels is true, and what stands between them beside |."""
    label_kind: Literal["auto", "classes"] = "auto"
    """With classes, each label is a class as written, even if it looks like a count or a list."""
    encoding: Annotated[str | None, AfterValidator(_codec)] = None
    """That of the files which are not in Unicode, such as cp1250; by default, a guess."""
    decimal: Literal["point", "comma"] | None = None
    """How to read 1,234 in a file whose other numbers leave it open; by default, as point."""
    dates: Literal["day-first", "month-first"] | None = None
    """How to read 01/02/2024 where the other dates leave it open; by default, month first."""
    sheet: str | None = None
    """The sheet of a workbook; by default, the largest visible one with the label."""
    scale: Literal["auto", "columns", "common", "none"] = "auto"
    """For matrices and vectors: by column, if their sizes differ; none also ignores vectors."""
    graph: bool = True
    """Whether an .npz file is a graph. One without edges is a table."""
    copies: Literal["once", "each"] = "once"
    """Whether a row's exact copies count once, in the audit and the split, or each by itself."""
    drop: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """Columns to ignore, separated by commas."""
    keep: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    """Columns to use even if they look like identifiers, or give the label away."""
    image_size: int | None = Field(None, ge=1, le=1024)
    """The side, in pixels, at which image files are read; by default their own, up to 224."""
    words: Literal["common", "all"] = "common"
    """Which words of free text count. A rare word's sums can single out its row."""
    decisions: str | None = None
    """A run folder, file or glob of audit files whose decision column is to be obeyed."""
    edges: str | None = None
    """An edge list that makes the rows of data.path the nodes of a graph."""
    node: str | None = None
    """The column with the names that data.edges uses; id or node, else rows count from 0."""
    labels_per_class: int | None = Field(None, ge=0)
    """The benchmark split of a graph; 20 for a fully labelled .npz file. 0 keeps all labels."""
    limit: int | None = Field(None, ge=1)
    """Train on a random sample of at most this many rows."""
    long_tail: float | None = Field(None, ge=1, le=1e6)
    """Thin the training rows by class, so that the first has this many times the last one's."""
    seed: int | None = Field(None, ge=0, lt=2**63)
    """Decides the split, the partition and the noise, and leaves only the training to seed."""
    download: bool = False
    """Fetch a built-in set that is not on this machine."""

    def suffix(self) -> str:
        single = isinstance(self.path, str) and not self.path.startswith(IN_MEMORY)
        single |= self.path == GRAPH_IN_MEMORY
        suffix = PurePath(str(self.path)).suffix.lower() if single and not self.name else ""
        return "" if suffix == ".npz" and not self.graph else suffix

    def is_table(self) -> bool:
        """Say whether these are the user's own tables or images."""
        return not self.name and self.suffix() not in (".mat", ".npz")

    def named_columns(self) -> list[str]:
        return [
            name for name in (self.label, self.true_label, self.site, self.id, self.group) if name
        ]

    def is_deployed(self) -> bool:
        return isinstance(self.path, str) and self.path.startswith(AT_SITES)

    def is_graph(self) -> bool:
        return bool(self.edges) or self.suffix() == ".npz"


Partition = Literal[
    "iid", "dirichlet", "bernoulli-dirichlet", "shards", "quantity", "community", "files"
]


def is_own_partition(name: str | None) -> bool:
    """Say whether it stands for a partitioner or for lists of rows."""
    return bool(
        name and (is_reference(name) or name.startswith(IN_MEMORY) or name.endswith(".json"))
    )


def _partition(name: str | None) -> str | None:
    if name and name not in get_args(Partition) and not is_own_partition(name):
        own = "a .json file of row numbers, or package.module:name"
        raise ValueError(f"expected {', '.join(get_args(Partition))}, {own}")
    return name


class SiteSettings(Section):
    count: int | None = Field(None, ge=1, le=100_000)
    """How many sites share the rows; 10, or fewer for a small file of your own."""
    fraction: float = Field(1.0, gt=0, le=1)
    """The share of sites that trains each round."""
    partition: Annotated[Partition | str | None, AfterValidator(_partition)] = None
    """How rows are shared; bernoulli-dirichlet if built in, else files, community or iid."""
    alpha: float | None = Field(None, ge=1e-6, le=1e6)
    """Dirichlet concentration, smaller being more uneven; 0.5, or 5 for bernoulli-dirichlet."""
    presence: float = Field(0.5, gt=0, le=1)
    """bernoulli-dirichlet: the chance that a site holds a class."""
    shards: int = Field(2, ge=1, le=1000)
    """shards: how many runs of label-sorted rows a site gets."""
    crossing: Literal["drop", "honour"] = "drop"
    """Edges between sites. Honouring them sends sums for each node on a boundary."""
    trainers: Annotated[dict[str, str] | None, BeforeValidator(_paired)] = None
    """Sites that choose their own trainer, as site:trainer, separated by commas."""
    names: Annotated[tuple[str, ...] | None, BeforeValidator(_listed)] = None
    """The sites of a deployment, separated by commas."""
    quorum: float = Field(0.5, ge=0, le=1)
    """The share of the sites asked that must answer soundly, for their answers to count."""
    timeout: float = Field(600.0, gt=0, le=1e6)
    """The seconds that a deployed site or simulated straggler has, or that a worker may stall."""
    dropout: float = Field(0.0, ge=0, le=1)
    """Simulation: the chance that a site is away for a round."""
    stragglers: float = Field(0.0, ge=0, le=1)
    """Simulation: the chance that a site is slow in a round."""
    delay: float = Field(600.0, gt=0)
    """The mean of a straggler's delay, in simulated seconds."""


NoiseKind = Literal[
    "none",
    "symmetric",
    "asymmetric",
    "instance",
    "candidates",
    "missing",
    "flip",
    "pairs",
    "matrix",
]
Share = Annotated[float, Field(ge=0, le=1)]
MAX_MATRIX_SIDE = 128  # of one that is written out in config.toml


def _rows_or_path(value: Any) -> Any:
    if isinstance(value, str) and not value.lstrip().startswith("[["):
        return value
    rows = json.loads(value) if isinstance(value, str) else value
    if not isinstance(rows, list | tuple) or len(rows) > MAX_MATRIX_SIDE:
        raise ValueError(f"expected a file, or up to {MAX_MATRIX_SIDE} rows of numbers")
    return rows


def _by_site(value: Any) -> Any:
    return _paired(value) if isinstance(value, str) and ":" in value else _listed(value)


class NoiseSettings(Section):
    kind: NoiseKind | None = None
    """The label noise that is added; symmetric, but none with data.path."""
    sites: float = Field(0.8, ge=0, le=1)
    """The share of sites affected (ρ)."""
    rate: float = Field(0.7, ge=0, le=1)
    """The mean rate at those sites (τ)."""
    spread: Literal["uniform", "fixed"] = "uniform"
    """Whether each site draws its own rate, or all use noise.rate."""
    draw: Literal["exact", "bernoulli"] = "exact"
    """Whether exactly that share of the sites is affected, or each one with that chance."""
    rates: Annotated[tuple[Share, ...] | dict[str, Share] | None, BeforeValidator(_by_site)] = None
    """In place of those four, each site's rate: in the order of their names, or as site:rate."""
    pairs: Annotated[dict[str, str] | None, BeforeValidator(_paired)] = None
    """pairs: the classes that flip, as from:to, separated by commas; else each to the next."""
    matrix: Annotated[
        str | tuple[tuple[float, ...], ...] | None, BeforeValidator(_rows_or_path)
    ] = None
    """matrix: a file or a list of C rows, each a true class's chances of every label."""
    edges: float = Field(0.0, ge=0, le=1)
    """Structure noise: the share of a graph's edges that is rewired across classes."""

    def assumed_share(self, rate: float | None) -> float:
        """Return the share of wrong labels that a method assumes: ``rate``, else ρτ or a fifth."""
        if rate is not None:
            return rate
        known = self.kind in ("symmetric", "asymmetric", "instance", "flip", "pairs")
        if not known or self.pairs or isinstance(self.rates, dict):
            return 0.2
        return min(fmean(self.rates) if self.rates else self.sites * self.rate, 0.9)


class StrategySettings(Section):
    name: str = "fedcova"
    """The method, or package.module:Class; auto is fedcova-plus for pixels, and else sift."""


Augmentation = Literal[
    "none",
    "crop",
    "flip",
    "crop-flip",
    "erase",
    "crop-erase",
    "crop-rand",
    "crop-rand-flip",
    "shift",
    "shift-flip",
    "shift-rand",
    "shift-rand-flip",
]


class TrainerSettings(Section):
    name: str = "auto"
    """What a site does with its rows, or package.module:Class; auto picks by its evidence."""
    epochs: int = Field(1, ge=1)
    """Passes over a site's rows in each round."""
    batch_size: int = Field(64, ge=0)
    """The most rows in one step; 0 is all of a site's rows."""
    optimizer: Literal["sgd", "adam", "muon"] = "sgd"
    """muon for resnet6. Its state starts afresh each round."""
    learning_rate: float = Field(0.1, gt=0)
    """The step size in the first round."""
    schedule: Literal["constant", "cosine", "exponential"] = "cosine"
    """How the step size changes over the rounds."""
    rate_decay: float = Field(0.9, gt=0, le=1)
    """exponential: the factor by which it falls after each round."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """The momentum of SGD or Muon, or Adam's β₁."""
    weight_decay: float = Field(5e-4, ge=0)
    """The L2 penalty; under Muon, each step shrinks the weights by this times its size."""
    max_gradient: float | None = Field(None, gt=0)
    """A longer gradient is shortened to this length; 1 for sift's piecewise, else no limit."""
    augment: Augmentation | None = None
    """shift-flip for resnet6, none for mlp, else crop-flip; no flip for digits and script."""
    crop_padding: int | None = Field(None, ge=1, le=1024)
    """The most pixels by which an image moves; an eighth of its side, or under shift a tenth."""


class ModelSettings(Section):
    name: str = "auto"
    """A network of fedsift's, torchvision's or timm's, or yours as package.module:function."""
    backbone: str | None = None
    """A frozen encoder: resnet18, dinov2-small, minilm, a Hugging Face model or its folder."""
    resolution: int | None = Field(None, ge=28, le=1024)
    """The side, in pixels, at which the frozen encoder sees images; 128 to 224, by their size."""
    pooling: Pooling = "own"
    """How it makes one vector: in its own way, or by an image's first token and a text's mean."""
    hidden: int | None = Field(None, ge=0, le=16_384)
    """The width of the hidden layer; it depends on the model. A ResNet with 0 has none."""
    dim: int | None = Field(None, ge=2, le=1024)
    """The number of features (d) under fedcova; 64 for mlp, 32 for resnet6, 128 for resnet18."""
    pooled: bool = False
    """ResNets, cnn: classify the mean of the feature maps, as clex needs."""
    twin: bool = False
    """Train a second network beside the one that predicts, as coteaching needs."""
    pretrained: bool = False
    """Start from model.weights, and train them all."""
    weights: str | None = None
    """A safetensors file, or a Hugging Face model; timm's for that network, from ImageNet."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """shallow, gated, linear, piecewise: the share of a layer's inputs that is dropped."""
    sparsity: float | None = Field(None, ge=0)
    """piecewise: the L1 penalty on its first layer."""
    skip: bool = False
    """piecewise: add the logistic regression that sift fits, as sift does by default."""
    scaling: Scaling = "none"
    """shallow, gated, linear: give every row the same sum, or the same length."""


class AuditSettings(Section):
    judge: Literal["auto", "kernel", "model"] = "auto"
    """What scores the labels; auto is kernel under fedsift audit and for your own tables."""
    all_rows: bool = False
    """Also list the rows that are held out from training; true under fedsift audit."""
    alone: bool = True
    """Compare the shared model with each site's own, on its listed held-out rows."""


class PrivacySettings(Section):
    level: Literal["auto", "masked", "open"] = "open"
    """masked: the server sees only totals. auto, as under audit and deploy: if the method can."""
    least_sites: int = Field(2, ge=2)
    """A masked sum is over this many sites or more."""
    least_rows: int = Field(3, ge=1)
    """A site sends no sums for a class or a candidate set of which it has fewer rows."""
    epsilon: float | None = Field(None, ge=0.01, le=1000)
    """Turns on differential privacy, with this ε for the whole run."""
    unit: Literal["site", "row"] = "site"
    """What ε protects: a whole site, from all but the server, or each row, from the server too."""
    total_epsilon: float | None = Field(None, ge=0.01, le=1000)
    """For fedsift deploy init: the ε that each site allows over all its runs."""
    delta: float = Field(1e-5, ge=1e-15, le=0.1)
    """Its δ, which should be well below one over the number of sites, or of rows."""
    clip: float = Field(1.0, gt=0, le=1e6)
    """The greatest length of a site's change to the network; 0.3 under fedcova."""
    public: str | None = None
    """Rows like the sites' that are no secret. The classes and the columns' scales are theirs."""
    transcript: bool = False
    """Write every message into its site's folder, under sent/ and received/."""

    @property
    def per_site(self) -> bool:
        """Whether differential privacy protects whole sites."""
        return bool(self.epsilon) and self.unit == "site"

    @property
    def per_row(self) -> bool:
        return bool(self.epsilon) and self.unit == "row"


class RaySettings(Section):
    address: str | None = None
    """An existing Ray cluster to run on, as host:port or auto; local starts fedsift's own."""

    def cluster(self) -> str | None:
        return None if self.address in ("", "local") else self.address


class Config(Section):
    data: DataSettings = DataSettings()
    sites: SiteSettings = SiteSettings()
    noise: NoiseSettings = NoiseSettings()
    strategy: SerializeAsAny[StrategySettings] = StrategySettings()
    trainer: SerializeAsAny[TrainerSettings] = TrainerSettings()
    model: ModelSettings = ModelSettings()
    audit: AuditSettings = AuditSettings()
    privacy: PrivacySettings = PrivacySettings()
    ray: RaySettings = RaySettings()
    rounds: int = Field(40, ge=1)
    """How many rounds to train, at most."""
    patience: int = Field(10, ge=0)
    """Stop after this many rounds without gain on a graph's stopping nodes; 0 never stops."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the training and, without data.seed, the split, the partition and the noise."""
    engine: Literal["auto", "ray", "local", "fork", "spawn"] = "auto"
    """Where sites run; auto is fork for the command on Linux, else spawn, ray or local."""
    workers: int | None = Field(None, ge=1, le=1024)
    """How many workers; one for each core, or on CUDA for each GPU."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where tensors live; auto is cuda when there is a GPU that PyTorch can use."""
    precision: Literal["auto", "full", "mixed"] = "auto"
    """mixed multiplies in bfloat16; auto is mixed for images, where the hardware gains by it."""
    tensorboard: bool = False
    """Also log each round's metrics for TensorBoard, under tensorboard/ in the folder."""

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed

    def trainer_at(self, site: str) -> str:
        return (self.sites.trainers or {}).get(site, self.trainer.name)

    def flat(self) -> dict[str, Any]:
        """Return the settings that were given or filled in, under dotted keys."""
        flat = {}
        dumped = self.model_dump(mode="json", by_alias=True, exclude_none=True, exclude_unset=True)
        for name, value in dumped.items():
            if isinstance(value, dict):
                flat.update({f"{name}.{key}": inner for key, inner in value.items()})
            else:
                flat[name] = value
        return flat
