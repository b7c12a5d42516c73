"""What a deployed site insists on, whatever the server asks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fedsift.config.parse import parse
from fedsift.config.schema import Config, PrivacySettings
from fedsift.core.errors import InputError, Refusal
from fedsift.privacy.gaussian import cost_of, epsilon_of
from fedsift.store.site_ledger import SiteLedger
from fedsift.strategies.choice import why_open

_BOUNDS = ("privacy.level", "privacy.least-sites", "privacy.total-epsilon")


@dataclass(frozen=True)
class Rules:
    """``required`` is the manifest's ``require``. All keys but `_BOUNDS` must be met exactly."""

    required: Mapping[str, Any]
    ledger: SiteLedger

    def checked(self, settings: dict[str, Any], given: dict[str, Any]) -> Config:
        """Return a run's config, or refuse it. ``given`` are its settings before any default."""
        config, own = parse(settings), self._own(_BOUNDS)
        exact = {key: value for key, value in self.required.items() if key not in _BOUNDS}
        if settings is given and config.strategy.name == "auto":
            exact.pop("strategy.name", None)  # it is checked once the data has decided
        if config.model_dump() != parse(settings | exact).model_dump():
            listed = ", ".join(f"{key}={value}" for key, value in exact.items())
            raise Refusal(f"it takes part only with {listed}.")
        privacy, needed = config.privacy, why_open(parse(given))
        unmasked = privacy.level == "open" or (privacy.level == "auto" and needed)
        if own.least_sites > 2 and (unmasked or privacy.least_sites < own.least_sites):
            raise Refusal(
                f"it needs masked sums, with privacy.least-sites={own.least_sites} or more."
            )
        if unmasked and (own.level == "masked" or (own.level == "auto" and not needed)):
            cause = f", and {needed}" if needed else ""
            raise Refusal(f"it takes part only with privacy.level=masked{cause}.")
        if own.total_epsilon and not privacy.epsilon:
            raise Refusal("it has a privacy.total-epsilon, and so needs privacy.epsilon.")
        return config

    def wants_transcript(self, given: dict[str, Any]) -> bool:
        """It also records a run that it refuses, if it requires a transcript."""
        return any(self._own(["privacy.transcript"], s).transcript for s in (given, self.required))

    def check_budget(self, run: str, privacy: PrivacySettings) -> None:
        """Runs add up as Gaussian mechanisms do, to less than the sum of their ε."""
        own = self._own([*_BOUNDS, "privacy.delta"])
        if own.total_epsilon and privacy.epsilon:
            cost = self.ledger.booked(but=run) + cost_of(privacy.epsilon, privacy.delta)
            if (total := epsilon_of(cost, own.delta)) > own.total_epsilon * (1 + 1e-6):
                raise Refusal(
                    f"this run would take its ε to {total:.3g}, past its "
                    f"privacy.total-epsilon={own.total_epsilon:g}."
                )

    def spend(self, run: str, privacy: PrivacySettings, share: float) -> None:
        """A run's whole ε is booked with its first sum. Each sum then takes its share of that."""
        assert privacy.epsilon
        self.check_budget(run, privacy)
        if not self.ledger.spend(run, cost_of(privacy.epsilon, privacy.delta), share):
            raise Refusal("it has spent this run's privacy.epsilon. Only a new run can ask again.")

    def _own(
        self, keys: Iterable[str], settings: Mapping[str, Any] | None = None
    ) -> PrivacySettings:
        settings = settings or self.required
        own = {key.removeprefix("privacy."): settings[key] for key in keys if key in settings}
        try:
            return PrivacySettings.model_validate(own)
        except ValueError as error:
            raise InputError(f"require: {error}") from None
