"""The server's side of the frozen and constant tensors: see `client.fixed_tensors`."""

from dataclasses import replace

from fedsift.client.fixed_tasks import Digest, compare_fixed, receive_fixed
from fedsift.client.fixed_tensors import FixedTensors
from fedsift.core.errors import InputError, some
from fedsift.core.federation import Federation
from fedsift.core.strategy import State
from fedsift.privacy.limits import Limits
from fedsift.server.job import Job
from fedsift.store.tensor_file import load_tensors, save_tensors

FILE = "fixed.safetensors"  # in the folder of an unfinished run, beside its checkpoint
_FORMAT = "1"


def share_fixed_tensors(job: Job, federation: Federation, resumed: State | None) -> None:
    """Give every site the values that the run began with, and put those into ``job.weights``.

    Args:
        job: The run.
        federation: Its sites.
        resumed: The state in its checkpoint, if it has one.
    """
    if resumed:
        _restore(job, resumed)
    elif job.weights.fixed:
        save_tensors(job.out / FILE, _FORMAT, job.weights.fixed)
    if not job.weights.fixed:
        return

    fixed = FixedTensors(job.weights.fixed)
    if not resumed:
        federation.wait_for(list(job.sites))
    recipients = _sites_that_lack(fixed, job, federation, is_resumed=resumed is not None)
    if recipients:
        received = federation.gather(receive_fixed, fixed, recipients)
        if len(received) < len(recipients) and not resumed:
            federation.fail("receive the network's frozen tensors")


def _sites_that_lack(
    fixed: FixedTensors, job: Job, federation: Federation, is_resumed: bool
) -> list[str]:
    """Return the sites that must be sent the tensors, which is all if they may not be asked."""
    if not Limits.of(job.config).allows_exact_figures:
        return list(job.sites)
    answers = federation.gather(compare_fixed, Digest(fixed.sha256))
    lacking = [site for site in job.sites if site not in answers or not answers[site].same]
    if is_resumed:  # a site that is away has had them before
        return [site for site in lacking if site in answers]
    return lacking


def _restore(job: Job, resumed: State) -> None:
    """Take the stored values, as the factory or ``model.weights`` may give others by now."""
    if job.weights.layout.is_plain:
        return
    path = job.out / FILE
    fixed = load_tensors(path, _FORMAT)[0] if path.exists() else {}
    stored = resumed.weights.keys() | fixed.keys()  # older checkpoints hold all among the weights
    missing = [name for name in job.weights.layout.roles if name not in stored]
    if missing:
        raise InputError(f"Cannot resume: the run has no values for {some(missing, 3)}.")
    job.weights = replace(job.weights, fixed=fixed)
