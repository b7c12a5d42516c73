"""Answer whether the model is any good, by setting it beside a guess that needs no model.

A `Score` gives the verdict and its words, for a run and for a single site alike. `model_answer`
adds what only a run's result knows.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsift.auditing.stages.thresholds import FEW_DISPUTES
from fedsift.core.errors import counted
from fedsift.evaluation.metrics.model_figures import MIN_TEST_ROWS, share_interval
from fedsift.reports.answers.answer import Answer
from fedsift.reports.wording.noise import UNKNOWN_NOISE, Noise, lower_bound
from fedsift.reports.wording.phrases import short_name
from fedsift.reports.wording.scored_rows import has_given_labels, scored_row_count

_QUESTION = "Is the model any good?"


class Quality(Enum):
    """What the test rows show of a model. "Guessing" is always giving the commonest class."""

    BEATS_GUESSING = auto()
    MISSES_A_CLASS = auto()  # It beats guessing, but clearly finds under half of some class.
    REPEATS_MISTAKES = auto()  # It matches far more labels than can be right.
    NO_BETTER = auto()  # It tells classes apart somewhat, but is not clearly right more often.
    NOT_LEARNED = auto()
    UNCLEAR = auto()  # The rows are too few.
    NOT_SCORED = auto()


@dataclass(frozen=True)
class Score:
    """How a model has done on rows that it was not trained on.

    Attributes:
        rows: The number of those rows.
        matches: On how many of them it has predicted the label.
        commonest_rows: How many have the commonest label, which guessing matches.
        learned: Whether it tells any classes apart, or None if that is not known.
        noise: The share of wrong labels where these rows come from, as far as it is known.
        labels: "given" or "true", or "" if the result does not say.
        scored_on: "test" or "validation".
    """

    rows: int
    matches: float
    commonest_rows: int
    learned: bool | None
    noise: Noise
    labels: str = "given"
    scored_on: str = "test"

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the share of labels that the model matches."""
        return share_interval(self.matches, self.rows)

    @property
    def is_above_guessing(self) -> bool:
        """Whether the model clearly matches more labels than guessing does."""
        low, _ = self.interval
        return self.rows >= MIN_TEST_ROWS and low > self.commonest_rows / self.rows

    @property
    def quality(self) -> Quality:
        """The verdict on the model."""
        if self.learned is False:
            return Quality.NOT_LEARNED
        if self.rows < MIN_TEST_ROWS or not self.learned:
            return Quality.UNCLEAR
        if not self.is_above_guessing:
            return Quality.NO_BETTER
        min_match_share, _ = self.interval
        max_right_share = 1 - (self.noise["low"] or 0)
        if min_match_share - max_right_share > FEW_DISPUTES:
            return Quality.REPEATS_MISTAKES
        return Quality.BEATS_GUESSING

    def headline(self, quality: Quality) -> tuple[str, str]:
        """Return a verdict in a sentence, and its tone."""
        figures = f"{self.matches / self.rows:.0%} against {self.commonest_rows / self.rows:.0%}"
        return {
            Quality.BEATS_GUESSING: (f"It beats guessing: {figures}.", "good"),
            Quality.MISSES_A_CLASS: (f"It beats guessing, {figures}, but has a weak spot.", "warn"),
            Quality.REPEATS_MISTAKES: ("No. It has learned wrong labels too.", "bad"),
            Quality.NO_BETTER: (f"It does not clearly beat guessing: {figures}.", "warn"),
            Quality.NOT_LEARNED: ("No. The model has not learned.", "bad"),
            Quality.UNCLEAR: (f"There are too few {self.scored_on} rows to tell.", "warn"),
        }[quality]

    def match_words(self) -> str:
        """Say on how many rows the model matches the label."""
        label = f"{self.labels} label".lstrip()
        rows = counted(self.rows, f"{self.scored_on} row")
        return f"It matches the {label} on {self.matches:,.0f} of {rows}, kept out of training."

    def guess_words(self, commonest_class: str = "") -> str:
        """Say what guessing matches. Give the name of the class that it guesses, if known."""
        name = f", “{short_name(commonest_class)}”," if commonest_class else ""
        return f"Always guessing the commonest label{name} matches {self.commonest_rows:,}."

    def wrong_label_words(self) -> str:
        """Say what wrong labels do to the score, or nothing if the labels are true."""
        if self.quality is Quality.REPEATS_MISTAKES:
            return (
                f"But at least {lower_bound(self.noise)} of the labels are wrong, so the model "
                "must be making the same mistakes."
            )
        if self.labels == "given":
            return "Wrong labels can make the model's score too low or too high."
        return ""


def model_answer(result: dict[str, Any]) -> tuple[Answer, Quality]:
    """Return the answer for a run, and the verdict from which the advice follows."""
    if result["accuracy"] is None or not result["confusion"]:
        text = "No rows with a known class were kept out of training to test it on."
        return Answer("model", _QUESTION, "That is not known.", text, "warn"), Quality.NOT_SCORED

    confusion = np.array(result["confusion"])
    score = _run_score(result, confusion)
    quality = score.quality
    commonest_class = result["classes"][confusion.sum(1).argmax()]
    sentences = [_score_words(result, score), score.guess_words(commonest_class)]
    if _is_constant(confusion):
        caveat = ", though its chances do tell rows apart" if score.learned else ""
        sentences.append(f"The model gives every row the same label{caveat}.")
    sentences += [score.wrong_label_words(), _reviewed_words(result)]
    if is_before_review(result):
        sentences.append("The model and its scores are from before the review.")

    missed = _missed_class_words(confusion, result["classes"])
    if missed and quality is Quality.BEATS_GUESSING:
        quality = Quality.MISSES_A_CLASS
        sentences.insert(0, missed)
    headline, tone = score.headline(quality)
    return Answer("model", _QUESTION, headline, " ".join(filter(None, sentences)), tone), quality


def is_before_review(result: dict[str, Any]) -> bool:
    """Say whether a person has made decisions since the model was trained and scored."""
    return bool(result.get("decisions", {}).get("since_run"))


def has_own_models(result: dict[str, Any]) -> bool:
    """Say whether each site trained a model of its own, and none was shared.

    ``accuracy`` is then the mean over those models, while ``confusion`` is the saved model's.
    """
    return bool(result["strategy"] == "solo")


def _run_score(result: dict[str, Any], confusion: NDArray[np.int64]) -> Score:
    """Read a run's score. ``confusion`` is C × C, the scored rows by label and prediction."""
    # A file of test rows has labels of its own, of which the audit says nothing.
    has_held_out_rows = any("gain" in site for site in result["sites"])
    noise_applies = has_held_out_rows and has_given_labels(result)
    rows = scored_row_count(result)
    score = Score(
        rows=rows,
        matches=result["accuracy"] * rows,
        commonest_rows=int(confusion.sum(1).max()),
        learned=result.get("model_learned"),
        noise=result.get("noise", UNKNOWN_NOISE) if noise_applies else UNKNOWN_NOISE,
        labels=result.get("test_labels", ""),
        scored_on=result["scored_on"],
    )
    if score.learned is not None:
        return score

    # ``model_learned`` is unknown if the rows are few, and in a result of the first release.
    if _is_constant(confusion) or (_is_at_chance(confusion) and rows >= MIN_TEST_ROWS):
        return replace(score, learned=False)
    return replace(score, learned=True) if score.is_above_guessing else score


def _is_constant(confusion: NDArray[np.int64]) -> bool:
    """Say whether the model has given every row the same class, though the labels differ."""
    label_count = np.count_nonzero(confusion.sum(1))
    predicted_count = np.count_nonzero(confusion.sum(0))
    return bool(label_count > 1 and predicted_count == 1)


def _is_at_chance(confusion: NDArray[np.int64]) -> bool:
    """Say whether the mean recall over the C classes with rows is 1 / C or less."""
    by_label = confusion.sum(1)
    is_present = by_label > 0
    recalls = confusion.diagonal()[is_present] / by_label[is_present]
    return bool(len(recalls) > 1 and recalls.sum() <= 1)


def _missed_class_words(confusion: NDArray[np.int64], classes: list[str]) -> str:
    """Name the worst of the classes whose recall is clearly under 50%, if there are any.

    A high accuracy hides such a class if it is rare, and the rare class often matters most.
    """
    missed = []
    counts = zip(classes, confusion.diagonal(), confusion.sum(1), strict=False)
    for name, found, rows in counts:
        if rows < MIN_TEST_ROWS:
            continue
        _, best_recall = share_interval(found, rows)
        if best_recall < 0.5:
            missed.append((best_recall, name, found, rows))
    if not missed:
        return ""
    _, name, found, rows = min(missed)
    how_many = f"only {found:,}" if found else "none"
    words = f"It finds {how_many} of the {rows:,} rows labelled “{short_name(name)}”"
    if len(missed) == 1:
        return f"{words}."
    return f"{words}, and under half of {counted(len(missed) - 1, 'other class', 'other classes')}."


def _score_words(result: dict[str, Any], score: Score) -> str:
    if has_own_models(result):
        return (
            f"Each site trained a model of its own. On {counted(score.rows, 'row')} kept out of "
            f"training, those match {result['accuracy']:.0%} of the labels on average. The "
            "largest site's is saved."
        )
    low, high = score.interval
    return f"{score.match_words()} On rows like them, expect {low:.0%} to {high:.0%}."


def _reviewed_words(result: dict[str, Any]) -> str:
    reviewed = result.get("accuracy_reviewed")
    if not reviewed:
        return ""
    return (
        f"Judging by the {reviewed['rows']:,} of those rows that a person has checked, it gets "
        f"the true class for about {reviewed['estimate']:.0%} "
        f"({reviewed['low']:.0%} to {reviewed['high']:.0%})."
    )
