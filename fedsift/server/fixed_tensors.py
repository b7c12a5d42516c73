"""The server's side of the frozen and constant tensors: see `client.fixed_tensors`."""

from dataclasses import replace

from fedsift.client.fixed_tasks import Digest, compare_fixed, receive_fixed
from fedsift.client.fixed_tensors import FixedTensors
from fedsift.core.errors import InputError, some
from fedsift.core.federation import Federation
from fedsift.core.strategy import State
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

    fixed, lacking = FixedTensors(job.weights.fixed), list(job.sites)
    if not resumed:
        federation.wait_for(lacking)
    if not job.config.privacy.epsilon:  # under which a site tells nothing without noise
        answers = federation.gather(compare_fixed, Digest(fixed.sha256))
        lacking = [site for site in lacking if site not in answers or not answers[site].same]
        if resumed:  # a site that is away has had them before
            lacking = [site for site in lacking if site in answers]
    if lacking:
        received = federation.gather(receive_fixed, fixed, lacking)
        if len(received) < len(lacking) and not resumed:
            federation.fail("receive the network's frozen tensors")


def _restore(job: Job, resumed: State) -> None:
    """Take the stored values, as the factory or ``model.weights`` may now give others."""
    if job.weights.layout.is_plain:
        return
    path = job.out / FILE
    fixed = load_tensors(path, _FORMAT)[0] if path.exists() else {}
    known = resumed.weights.keys() | fixed.keys()  # earlier releases kept all among the weights
    if missing := [name for name in job.weights.layout.roles if name not in known]:
        raise InputError(f"Cannot resume: the run has no values for {some(missing, 3)}.")
    job.weights = replace(job.weights, fixed=fixed)
