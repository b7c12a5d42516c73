"""What a deployed site insists on, whatever the server asks.

A site's rules are the ``require`` table of its manifest. Three keys there are bounds, which a run
may be stricter than. Every other key must have exactly the required value.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fedsift.config.parse import parse
from fedsift.config.schema import Config, PrivacySettings
from fedsift.core.errors import InputError, Refusal
from fedsift.privacy.gaussian import cost_of, epsilon_of
from fedsift.store.site_ledger import SiteLedger
from fedsift.strategies.choice import why_open

_BOUND_KEYS = ("privacy.level", "privacy.least-sites", "privacy.total-epsilon")
_ROUNDING_TOLERANCE = 1e-6  # so that a run may spend exactly what remains


@dataclass(frozen=True)
class Rules:
    """A site's checks on a run. Each raises `Refusal`, whose reason the server is told.

    Attributes:
        required: The manifest's ``require``.
        ledger: The site's record of the privacy budget that runs have spent.
    """

    required: Mapping[str, Any]
    ledger: SiteLedger

    def checked(self, settings: dict[str, Any], given: dict[str, Any]) -> Config:
        """Return a run's config, or refuse the run.

        A site checks each run twice: before it reads its data, and once the run is open.

        Args:
            settings: The settings to check. At the first check, pass the very object ``given``.
            given: The run's settings before any default was chosen to suit the data.
        """
        config = parse(settings)
        bounds = _privacy_settings(self.required, _BOUND_KEYS)
        self._check_exact_keys(config, settings, is_first_check=settings is given)
        _check_masking(config.privacy, bounds, why_open(parse(given)))
        if bounds.total_epsilon and not config.privacy.epsilon:
            raise Refusal("it has a privacy.total-epsilon, and so needs privacy.epsilon.")
        return config

    def wants_transcript(self, given: dict[str, Any]) -> bool:
        """Say whether the run's settings or the site's rules ask for a transcript.

        So a site that requires one also records a run that it refuses.
        """
        return any(
            _privacy_settings(settings, ["privacy.transcript"]).transcript
            for settings in (given, self.required)
        )

    def check_budget(self, run: str, privacy: PrivacySettings) -> None:
        """Refuse the run with this id if it would exceed the site's ``privacy.total-epsilon``.

        Runs compose as Gaussian mechanisms do, to less than the sum of their ε.
        """
        bounds = _privacy_settings(self.required, [*_BOUND_KEYS, "privacy.delta"])
        if not (bounds.total_epsilon and privacy.epsilon):
            return
        total_cost = self.ledger.booked(but=run) + cost_of(privacy.epsilon, privacy.delta)
        total_epsilon = epsilon_of(total_cost, bounds.delta)
        if total_epsilon > bounds.total_epsilon * (1 + _ROUNDING_TOLERANCE):
            raise Refusal(
                f"this run would take its ε to {total_epsilon:.3g}, past its "
                f"privacy.total-epsilon={bounds.total_epsilon:g}."
            )

    def spend(self, run: str, privacy: PrivacySettings, share: float) -> None:
        """Charge one sum to a run's budget, or refuse if too little of that remains.

        Args:
            run: The run's id. Its whole ε is booked with its first sum.
            privacy: The run's settings, which have an ε.
            share: The fraction of the run's budget that this sum uses.
        """
        assert privacy.epsilon
        self.check_budget(run, privacy)
        if not self.ledger.spend(run, cost_of(privacy.epsilon, privacy.delta), share):
            raise Refusal("it has spent this run's privacy.epsilon. Only a new run can ask again.")

    def _check_exact_keys(
        self, config: Config, settings: dict[str, Any], is_first_check: bool
    ) -> None:
        """Refuse a run whose config would change if the required values were put into it."""
        exact = {key: value for key, value in self.required.items() if key not in _BOUND_KEYS}
        if is_first_check and config.strategy.name == "auto":
            exact.pop("strategy.name", None)  # It is checked once the data has decided it.
        if config.model_dump() != parse(settings | exact).model_dump():
            listed = ", ".join(f"{key}={value}" for key, value in exact.items())
            raise Refusal(f"it takes part only with {listed}.")


def _check_masking(privacy: PrivacySettings, bounds: PrivacySettings, obstacle: str) -> None:
    """Refuse a run that hides the site's sums less well than its bounds require.

    Args:
        privacy: The run's settings.
        bounds: The site's.
        obstacle: Why the run's method cannot be masked, or "" if it can.
    """
    is_unmasked = privacy.level == "open" or (privacy.level == "auto" and bool(obstacle))
    if bounds.least_sites > 2 and (is_unmasked or privacy.least_sites < bounds.least_sites):
        raise Refusal(
            f"it needs masked sums, with privacy.least-sites={bounds.least_sites} or more."
        )
    needs_masks = bounds.level == "masked" or (bounds.level == "auto" and not obstacle)
    if is_unmasked and needs_masks:
        cause = f", and {obstacle}" if obstacle else ""
        raise Refusal(f"it takes part only with privacy.level=masked{cause}.")


def _privacy_settings(settings: Mapping[str, Any], keys: Iterable[str]) -> PrivacySettings:
    """Parse some of the ``privacy.`` keys of flat settings. All others keep their defaults."""
    values = {key.removeprefix("privacy."): settings[key] for key in keys if key in settings}
    try:
        return PrivacySettings.model_validate(values)
    except ValueError as error:
        raise InputError(f"require: {error}") from None
