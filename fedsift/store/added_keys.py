"""The keys that an earlier release's config.toml lacks, each with the value that it ran with."""

ADDED_KEYS: dict[str, object] = {
    "audit.alone": False,
    "data.copies": "each",
    "data.graph": True,
    "data.label-kind": "classes",
    "data.scale": "none",
    "data.words": "all",
    "model.pooling": "plain",
    "model.skip": False,
    "noise.draw": "exact",
    "trainer.rate-decay": 0.9,
    "privacy.level": "open",
    "privacy.least-sites": 2,
    "privacy.unit": "site",
    "privacy.transcript": False,
}
