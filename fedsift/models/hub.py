"""Fetch a model's files from Hugging Face, or find them in its cache."""

from pathlib import Path

from fedsift.core.errors import InputError

WEIGHTS = "model.safetensors"  # other formats are pickles


def fetch(model: str, key: str, revision: str | None = None) -> Path:
    """Return the folder of a model's weights and settings. The network is used only once."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        needed = WEIGHTS, "config.json"
        cached = [try_to_load_from_cache(model, name, revision=revision) for name in needed]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        # The weights come last, so that their presence shows that the rest is there.
        for files in (["*.json", "*.txt", "*.model"], [WEIGHTS]):
            folder = Path(snapshot_download(model, revision=revision, allow_patterns=files))
    except Exception as error:  # the hub's errors share no base class
        cause = "it is not in the cache, and Hugging Face cannot be reached"
        if any(isinstance(e, HfHubHTTPError | HFValidationError) for e in (error, error.__cause__)):
            cause = "it is no folder, and Hugging Face serves no model of that name"
        raise InputError(
            f"{key}: could not fetch {model}: {cause}. Run once with a network, or download "
            f"it elsewhere and set {key} to its path."
        ) from None
    if not (folder / WEIGHTS).exists():
        raise InputError(f"{key}: {model} has no {WEIGHTS}, and pickled weights are never loaded.")
    return folder
