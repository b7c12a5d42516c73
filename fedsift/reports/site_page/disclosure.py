"""Tell a site what it has sent, and what protects that.

A run stores its paragraphs with the review, so a page may show those of an earlier release. The
terms that they use are therefore explained apart from them.
"""

from functools import lru_cache

from fedsift.config.schema import Config
from fedsift.reports.markup.html import Section, fragment

_NO_ROWS = "No row, and no verdict on a row, was sent. This page and audit.csv stay here."
_SIMULATED = (
    "This run was a simulation on one machine, which held the rows of all sites. "
    "What follows holds for the messages that the simulated site sent."
)
_FIGURES = (
    "The server also got these facts under this site's name: its columns' names, its common "
    "categories and units, the columns in which it differs from other sites, its numbers of rows "
    "and of each label, how well the model fitted its labels in each round of training, how its "
    "labels agree with the model, the model's scores on its test rows, the audit's totals, and "
    "the numbers of any decisions that the run began with. "
    "A site that knows its true labels also sends how many of its labels are wrong, and how well "
    "the audit and the training have dealt with those."
)
_MODEL = "The server and every site get the trained model, which can show that a row was used."

# For each term: the word by which a paragraph uses it, and its meaning.
_TERMS = {
    "Sums": (
        "sums",
        "Numbers added up over many rows, such as a column's total or a step of training. "
        "The server combines those of all sites into the shared model.",
    ),
    "Masks": (
        "masks",
        "Random numbers that a site adds to its sums before sending them. The masks of all sites "
        "cancel out, so masked sums show the server their total, but no single site's part.",
    ),
    "Roster": ("roster", "The list of the other sites' keys, from which the masks are made."),
    "Differential privacy": (
        "differential privacy",
        "Random noise is added, which provably limits what the results can tell about any one "
        "row or site. The smaller ε and δ are, the less they can tell.",
    ),
}

_TEMPLATE = """\
<p class="muted">This is about the run. Any totals were sent as they stood at its end.</p>
{% for paragraph in paragraphs %}<p>{{ paragraph }}</p>
{% endfor %}<div class="small">{{ facts(terms) }}</div>
"""


@lru_cache(maxsize=1)  # it is the same for all of a simulation's sites
def disclosure_section(paragraphs: tuple[str, ...]) -> Section:
    """Show a run's `privacy_paragraphs`, and explain the terms that they use."""
    text = " ".join(paragraphs).lower()
    terms = [(term, meaning) for term, (word, meaning) in _TERMS.items() if word in text]
    body = fragment(_TEMPLATE, paragraphs=paragraphs, terms=terms)
    return Section("privacy", "What left this site", body)


def privacy_paragraphs(config: Config, keys_checked: bool = True) -> list[str]:
    """Return the paragraphs under "What left this site" on a site's page.

    Args:
        config: The run's settings.
        keys_checked: Whether the site has checked the other sites' keys against a roster.
    """
    paragraphs = [] if config.data.is_deployed() else [_SIMULATED]
    paragraphs += [_NO_ROWS, _on_masks(config, keys_checked), *_on_guarantee(config)]
    if config.privacy.transcript:
        paragraphs.append("Every message is in sent/ and received/, beside this page.")
    return paragraphs


def _on_masks(config: Config, keys_checked: bool) -> str:
    if config.privacy.level != "masked":
        return (
            "Sums over this site's rows were sent without masks, so the server could read them. "
            "It may be able to rebuild rows from them."
        )
    text = (
        "Sums over this site's rows were sent, hidden under masks. The server could read only "
        f"totals over {config.privacy.least_sites} sites or more. Sites that know each other's "
        "parts can work out the rest of a total."
    )
    if not keys_checked:
        text += " This site has no roster, so it took the server's word for the others' keys."
    return text


def _on_guarantee(config: Config) -> list[str]:
    privacy = config.privacy
    bound = f"differential privacy with ε = {privacy.epsilon or 0:g} and δ = {privacy.delta:g}"
    if privacy.per_row:
        return [
            f"Proved: each row has {bound}, also from the server and from any one other site. "
            "The sites added the noise themselves. No other figure left."
        ]
    if privacy.per_site:
        return [
            f"Proved: this whole site has {bound}, from all but the server, which added the noise. "
            "No other figure left."
        ]
    if privacy.level == "masked":
        tested = "Tested, but not proved: the totals hold too little detail to rebuild a row from."
        return [_FIGURES, f"{tested} {_MODEL}"]
    return [_FIGURES, f"There is no guarantee of privacy. {_MODEL}"]
