"""The settings that a deployment cannot honour, and those that would void differential privacy."""

from collections.abc import Mapping

from fedsift.config.schema import AT_SITES, Config, PrivacySettings, key_of
from fedsift.core.errors import InputError

PRIVATE_STRATEGIES = ("fedavg", "fedcova")


def _refuse(found: Mapping[str, object], reason: str) -> None:
    for setting, is_set in found.items():
        if is_set:
            raise InputError(f"{setting} {reason}.")


def check_deployment(config: Config) -> None:
    data, sites = config.data, config.sites
    own = {"data.edges": data.edges, "data.decisions": data.decisions}
    if not data.is_deployed():
        found = {key: str(path).startswith(AT_SITES) for key, path in own.items()}
        found["privacy.total-epsilon"] = bool(config.privacy.total_epsilon)
        _refuse({"sites.names": sites.names, **found}, "is for a deployment: see fedsift deploy")
        return
    if not sites.names or len(set(sites.names)) < len(sites.names):
        raise InputError("sites.names must name each deployed site once.")
    if (least := config.privacy.least_sites) > max(len(sites.names), 2):
        raise InputError(f"privacy.least-sites={least}, but there are {len(sites.names)} sites.")
    simulated = {
        "data.name": data.name,
        "data.site": data.site,
        "data.limit": data.limit,
        "data.long-tail": data.long_tail,
        "noise.matrix, as a file,": isinstance(config.noise.matrix, str),
        "sites.count": sites.count,
        "sites.partition": sites.partition not in (None, "files"),
        "sites.crossing=honour": sites.crossing == "honour",
        "sites.dropout": sites.dropout,
        "sites.stragglers": sites.stragglers,
        "noise.edges": config.noise.edges,
    }
    _refuse(simulated, "is for simulation. In a deployment, each site brings its own rows")
    for key, path in own.items():
        inside = str(path).removeprefix(AT_SITES).replace("\\", "/")
        if path and (inside == path or ":" in inside or {"", ".."} & set(inside.split("/"))):
            reason = f"in a deployment, give {AT_SITES}PATH, inside a site's folder"
            raise InputError(f"{key}: {reason}.")


def check_privacy(config: Config) -> None:
    privacy, data, flat = config.privacy, config.data, config.flat()
    if not privacy.epsilon:
        usual = vars(PrivacySettings())
        keys = ("delta", "clip", "public", "unit", "total_epsilon")
        changed = {f"privacy.{key_of(key)}": getattr(privacy, key) != usual[key] for key in keys}
        _refuse(changed, "does nothing without privacy.epsilon")
        return
    trainers = {config.trainer.name, *(config.sites.trainers or {}).values()}
    name = config.strategy.name
    if privacy.per_row:
        unfit = {
            f"strategy.name={name}, unlike sift,": name != "sift",
            "A trainer other than ce": trainers - {"auto", "ce"},
            "privacy.level=open": privacy.level == "open",
            "privacy.clip": privacy.clip != PrivacySettings().clip,
            "sites.fraction": config.sites.fraction < 1,
        }
        _refuse(unfit, "does not go with privacy.unit=row")
        by_other_rows = {
            "data.limit": data.limit,
            "data.long-tail": data.long_tail,
            "noise.kind, at deployed sites,": data.is_deployed() and config.noise.kind != "none",
        }
        reason = "would let one row change which others train, or their labels"
        _refuse(by_other_rows, f"does not go with privacy.unit=row, as it {reason}")
    elif name == "sift":
        raise InputError("privacy.epsilon with strategy.name=sift needs privacy.unit=row.")
    outside = {
        f"strategy.name={name}, unlike fedavg and fedcova,": privacy.per_site
        and name not in PRIVATE_STRATEGIES,
        "audit.judge=kernel": privacy.per_site and config.audit.judge == "kernel",
        "strategy.corrector, which ranks the sites,": flat.get("strategy.corrector"),
        "strategy.means": flat.get("strategy.means"),
        "dpcls without trainer.exact=true": "dpcls" in trainers and not flat.get("trainer.exact"),
        "A graph, or a .mat file,": data.is_graph() or data.suffix() == ".mat",
    }
    _refuse(outside, "would release more than privacy.epsilon accounts for")
    if data.name:
        _refuse({"privacy.public": privacy.public}, "is for your own files")
    elif not privacy.public:
        raise InputError(
            "privacy.epsilon needs privacy.public: a file of public or made-up rows like the "
            "sites'. Classes and scales taken from the sites would be outside the guarantee."
        )
