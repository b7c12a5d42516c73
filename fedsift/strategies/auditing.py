"""A site's audit: whose opinion counts for which row, and which labels are exempt."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedsift.data.evidence import NO_LABEL, class_counts, single_labels
from fedsift.messages.records import Figures
from fedsift.methods.audit import believe, decide, too_doubtful, unverifiable
from fedsift.methods.calibration import matching_temperature
from fedsift.methods.noise_model import fit_noise_model, is_proven

if TYPE_CHECKING:
    from fedsift.client.site import Site
    from fedsift.strategies.base import Role

_LEAST_SHARE = 1e-9  # keeps the logarithm of a propagated probability finite
_MATCHED_ROWS = 2000


def audit_site(site: Site, role: Role) -> Figures:
    """Have the site write its audit, and return the totals."""
    options, data = role.request.options, site.whole
    counts = role.class_counts(site)
    evidence, labels = torch.tensor(data.evidence), torch.from_numpy(single_labels(data.evidence))
    single = labels != NO_LABEL

    scores, blind = _model_scores(site, role)
    if site.graph:  # a node's class depends on its neighbours, so only its site can predict it
        site.remember({"predicted": scores.argmax(1)})
    totals = class_counts(data.evidence) if counts is None else counts
    priors = torch.tensor(totals) if role.has_priors else None
    noise = fit_noise_model(scores, labels, priors)
    posterior, temperature = believe(noise, scores, evidence), noise.temperature
    # No other site can vouch for a model that is the site's own, or under differential privacy.
    alone = counts is None or role.config.privacy.epsilon
    proven = is_proven([noise.agreement]) if alone else options.get("proven", True)

    if "judge" in options:
        believed, unseen = role.judge_role.opinion(site)
        # A trainer that infers labels knows more of the rows that have no single one.
        by_judge = role.judge_role.known_classes()[labels].where(
            single, not site.trainer.infers_labels
        )
        posterior = torch.where(by_judge[:, None], believed, posterior)
        blind &= ~by_judge
        step = 1 + len(labels) // _MATCHED_ROWS
        temperature = matching_temperature(scores[::step].numpy(), unseen[::step].numpy())
    if data.fixed is not None:
        posterior = evidence.double().where(torch.tensor(data.fixed)[:, None], posterior)

    kept = unverifiable(labels, counts, data.held) | blind | (single & (not proven))
    if "judge" in options:
        kept |= too_doubtful(posterior, labels.where(~kept, NO_LABEL))
    verdicts = decide(posterior, evidence, kept)
    site.publish(verdicts)
    figures = verdicts.totals() | ({"no_evidence": int(blind.sum())} if blind.any() else {})
    if single.any():
        figures |= {"agreement": noise.agreement, "temperature": temperature}
    return figures


def _model_scores(site: Site, role: Role) -> tuple[Tensor, Tensor]:
    """Return the model's scores for all rows, and mark those that rest on no evidence."""
    blind = torch.zeros(len(site.whole.rows), dtype=torch.bool)
    shares = site.trainer.predict(site, lambda: role.opinion(site))
    if shares is None:
        scores = role.scores(site)
    else:
        blind[: len(shares)] = torch.tensor(unreached := shares.sum(1) == 0)
        if unreached.any():
            shares = np.where(unreached[:, None], role.opinion(site), shares)
        scores = torch.tensor(shares + _LEAST_SHARE).log()
    if held := site.whole.held:
        scores = torch.cat([scores, role.classify(site, torch.tensor(site.whole.features[-held:]))])
    return scores, blind
