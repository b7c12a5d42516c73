"""The four answers with which a site's page begins. They use only what the site itself knows."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsift.evaluation.metrics.paired import Alone
from fedsift.reports.answers.answer import Answer, Step
from fedsift.reports.answers.model import Quality, Score
from fedsift.reports.answers.next_steps import (
    SAMPLE_ADVICE,
    may_have_own_rule,
    model_step,
    review_words,
    train_again_step,
    unmarked_words,
)
from fedsift.reports.commands import ADAPTED_FOLDER, NEW_ROWS, Commands
from fedsift.reports.wording.noise import (
    SAMPLE_ROWS,
    Noise,
    action_words,
    certainty_headline,
    certainty_words,
    decision_words,
    is_clean,
    lower_bound,
    unmeasured_words,
)
from fedsift.reports.wording.phrases import percentage

_HARDLY_ANY = 0.005  # a share of the labels that fills no dot of the picture


@dataclass(frozen=True)
class SiteFigures:
    """What a site's answers rest on.

    Attributes:
        totals: From `Verdicts.totals`.
        noise: From `Verdicts.noise_figures`.
        decisions: From `Decisions.counts`, or None if there are none.
        suspects: The number of undecided single labels that are corrected, or need a look.
        alone: The comparison of the shared model with the site's own, if there was one.
        is_reviewable: Whether the rows are the user's own, which the review page can show.
    """

    totals: dict[str, Any]
    noise: Noise
    decisions: dict[str, int] | None
    suspects: int
    alone: Alone | None
    is_reviewable: bool

    @property
    def labels(self) -> int:
        """The number of rows with a single label."""
        return sum(self.totals["counts"])

    @property
    def doubted_share(self) -> float:
        """The share of the single labels that are suspects."""
        return self.suspects / max(self.labels, 1)

    @property
    def is_clean(self) -> bool:
        """Whether the labels look clean."""
        return is_clean(self.totals, self.noise)


@dataclass(frozen=True)
class SiteCommands:
    """The commands that a site's page can offer.

    Attributes:
        site: Those for the site's folder.
        run: Those for the run's folder, which holds the site's. A deployed site has none.
        shared_model: Those for the folder with the shared model, if the site can reach one.
        adapted_model: Those for the folder with any model that was adapted to the site.
    """

    site: Commands
    run: Commands | None
    shared_model: Commands | None
    adapted_model: Commands

    @classmethod
    def for_folder(cls, folder: Path) -> "SiteCommands":
        """Return the commands for a site's folder, as this process sees it."""
        site = Commands.for_folder(folder)
        if folder.parent.name == "sites":
            run = Commands(os.path.normpath(f"{site.path}/../.."))
            return cls(site, run, shared_model=run, adapted_model=site)
        # Earlier releases left a deployed site neither a config.toml nor the shared model.
        if (folder / "start.json").exists() and not (folder / "config.toml").exists():
            return cls(site, None, shared_model=None, adapted_model=site)
        return cls(site, None, shared_model=site, adapted_model=site.inside(ADAPTED_FOLDER))


def site_answers(figures: SiteFigures, commands: SiteCommands) -> list[Answer]:
    """Say if a site has a problem, how sure that is, how good the model is, and what to do."""
    model_answer, quality = _model_answer(figures.alone, figures.noise)
    steps = [*_label_steps(figures, commands), *_model_steps(figures, quality, commands)]
    if figures.is_reviewable and commands.site.is_from_site_folder:
        steps.append(_docker_step(commands.site))
    return [
        _problem_answer(figures),
        _certainty_answer(figures),
        model_answer,
        Answer("next", "What to do next", steps=steps),
    ]


def _problem_answer(figures: SiteFigures) -> Answer:
    headline, tone = _problem_headline(figures)
    sentences = []
    if figures.decisions:
        sentences.append(f"A person has decided on {decision_words(figures.decisions)}.")
    actions = action_words(figures.totals)
    if actions:
        sentences.append(f"Of the others, {actions}." if figures.decisions else f"{actions}.")
    if figures.noise["estimate"] is None and figures.suspects:
        sentences.append(f"That puts {percentage(figures.doubted_share)} of the labels in doubt.")
    question = "Does this site have a problem?"
    return Answer("problem", question, headline, " ".join(sentences), tone)


def _problem_headline(figures: SiteFigures) -> tuple[str, str]:
    """Return the answer in a sentence, and its tone. Only a lower bound makes it a yes."""
    noise = figures.noise
    if not figures.labels:
        return "It has no single labels to check.", ""
    if noise["estimate"] is None:
        return "The audit cannot tell yet.", "warn"
    if figures.is_clean:
        return "No: its labels look clean.", "good"
    share = f"about {percentage(noise['estimate'])} of its labels"
    still = "still " if figures.decisions else ""
    if lower_bound(noise):
        return f"Yes: {share} are {still}wrong.", "bad"
    if noise["estimate"] < _HARDLY_ANY:
        return "Probably not, but that is not sure yet.", ""
    return f"Possibly: {share} {still}look wrong.", ""


def _certainty_answer(figures: SiteFigures) -> Answer:
    question = "How sure is that?"
    if not figures.labels:
        return Answer("certainty", question, text="Nothing is claimed about wrong labels.")
    text = certainty_words(figures.noise)
    if figures.decisions:
        text = f"{text} {unmeasured_words(figures.noise)}".rstrip()
    return Answer("certainty", question, certainty_headline(figures.noise), text)


def _model_answer(alone: Alone | None, noise: Noise) -> tuple[Answer, Quality]:
    question = "Is the model any good here?"
    if alone is None:
        text = (
            "It was not tested at this site. That takes five labelled rows that were kept out of "
            "training here, and a run with audit.alone and audit.all-rows, as fedsift audit has. "
            "The run's report.html has the model's overall score."
        )
        return Answer("model", question, "That is not known.", text, "warn"), Quality.NOT_SCORED

    score = Score(
        rows=sum(alone.shared),
        matches=alone.shared.both + alone.shared.first,
        commonest_rows=alone.commonest_rows or 0,
        learned=alone.learned,
        noise=noise,
    )
    sentences = [score.match_words()]
    if alone.commonest_rows is None:  # an earlier release made the comparison
        quality = Quality.NOT_SCORED
        headline = f"It matches {score.matches / score.rows:.0%} of the labels."
        tone = ""
    else:
        quality = score.quality
        headline, tone = score.headline(quality)
        sentences.append(score.guess_words())
    if quality is Quality.NOT_LEARNED and lower_bound(noise):
        headline = "It scores poorly here, but the wrong labels may be the cause."
        tone = "warn"
    sentences += [score.wrong_label_words(), _comparison_words(alone)]
    return Answer("model", question, headline, " ".join(filter(None, sentences)), tone), quality


def _comparison_words(alone: Alone) -> str:
    """Say whether the shared model or the site's own does better, if that is clear."""
    if alone.lead["low"] > 0:
        return "It does better than a model trained on this site's rows only."
    if alone.lead["high"] < 0:
        return (
            "A model trained on this site's rows only does better. The columns or the labels may "
            "mean something else here than at the other sites."
        )
    return ""


def _label_steps(figures: SiteFigures, commands: SiteCommands) -> Iterator[Step]:
    if not figures.is_reviewable:
        yield Step("Look at the audit's verdict on every row, in audit.csv beside this page.")
        return
    totals = figures.totals
    decided = figures.decisions or {"total": 0, "changed": 0, "dropped": 0}
    if decided["total"] < totals["rows"]:
        yield Step(_review_advice(figures), commands.site.review())
    if totals["relabel"] or totals["fill"] or decided["changed"] or decided["dropped"]:
        yield Step(
            "Take the corrected table from this page's folder. There, changes.csv lists each "
            "change, and who made it. Your own files are untouched."
        )
    if figures.decisions:
        yield _train_again(commands)


def _review_advice(figures: SiteFigures) -> str:
    if not figures.labels:
        return "Check the suggested labels."
    advice = review_words(figures.is_clean, bool(figures.decisions))
    if figures.totals["rows"] <= SAMPLE_ROWS:
        return f"{advice} This site is small enough to check every row."
    if figures.noise["basis"] == "visible":
        return f"{advice} {SAMPLE_ADVICE}"
    return f"{advice} {unmarked_words(figures.noise, [figures.totals])}".rstrip()


def _train_again(commands: SiteCommands) -> Step:
    if commands.run:
        return train_again_step(commands.run)
    text = (
        "For the model to learn from new decisions, ask whoever runs the server to start a run "
        "with this setting:"
    )
    return Step(text, shlex.quote(f"data.decisions=sites:runs/{commands.site.run_name}"))


def _model_steps(figures: SiteFigures, quality: Quality, commands: SiteCommands) -> Iterator[Step]:
    shared_model = commands.shared_model if figures.is_reviewable else None
    step = model_step(quality, shared_model)
    if step:
        yield step
    # A deployed site has no run's report to tell it of the model's uses.
    is_advised_against = quality in (Quality.NOT_LEARNED, Quality.REPEATS_MISTAKES)
    if shared_model and not commands.run and not is_advised_against:
        if not step:
            text = "The shared model is in this page's folder. Test it before you rely on it."
            yield Step(f"{text} Put your file in place of {NEW_ROWS}.", shared_model.predict())
        yield Step("Check the labels of new rows, without another run.", shared_model.check())
        yield Step("Export the model, for programs without fedsift.", shared_model.export())
    if figures.alone and figures.alone.adapted_wins and may_have_own_rule(figures.noise):
        text = (
            "If a review shows that this site's labels are right, use the model that was adapted "
            "to them, which fits them better than the shared one."
        )
        if figures.is_reviewable:
            command = commands.adapted_model.predict()
            yield Step(f"{text} Put your file in place of {NEW_ROWS}.", command)
        else:
            yield Step(text)


def _docker_step(commands: Commands) -> Step:
    """Say how to run the page's commands, if the site's container has written the page."""
    text = (
        "If this machine has no fedsift command, put “docker compose run --rm” before each of "
        "these commands, and keep your files in the site's folder. Only the review differs:"
    )
    words = ["docker", "compose", "run", "--rm", "--service-ports", "review", commands.path]
    return Step(text, shlex.join(words))
