"""What a simulator does to a dataset: it shares the rows, adds noise, and keeps the truth."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedsift.client.dataset import LocalDataset
from fedsift.config.schema import Config
from fedsift.core.errors import InputError
from fedsift.core.evidence import (
    NO_LABEL,
    Evidence,
    Labels,
    from_labels,
    is_informative,
    single_labels,
)
from fedsift.core.seeds import generator
from fedsift.data.dataset import DataSchema, Dataset, DatasetGraph
from fedsift.data.labels.coding import in_order
from fedsift.data.pipeline.splits import Names
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Indices
from fedsift.evaluation.outcomes import Truth
from fedsift.evaluation.scoring import Scorer
from fedsift.models.inference.site_offsets import sites_of_rows
from fedsift.models.spec import ModelSpec
from fedsift.sim.graphs import rewire, share_between, site_graphs
from fedsift.sim.noise import add_label_noise, named_rates, site_rates
from fedsift.sim.partitions import numbered_sites, rows_by_site
from fedsift.sim.transitions import transition_matrix

MAX_BOUNDARY_VALUES = 2**25


class NoisyDataset(LocalDataset):
    """A deployed site has one too, as it may add noise to its own rows and be scored on them."""

    @cached_property
    def rows(self) -> Dataset:
        rows, share = super().rows, self.config.noise.edges
        if not (rows.graph and share):
            return rows
        edges = rewire(
            rows.graph.edges, rows.strata, share, generator(self.config.data_seed, "edges")
        )
        before, after = (share_between(graph, rows.strata) for graph in (rows.graph.edges, edges))
        note = f"Rewiring took the edges between classes from {before:.1%} to {after:.1%}."
        self.notes.append(note)
        return replace(rows, graph=replace(rows.graph, edges=edges))

    @cached_property
    def site_rows(self) -> Mapping[str, Indices]:
        if self.site:
            return super().site_rows
        return rows_by_site(self.rows, self.config, self.notes, self.frames)

    @cached_property
    def sites(self) -> dict[str, SiteData]:
        evidence = self._noisy_evidence()
        if self.config.strategy.name == "clean":
            evidence = cleaned(self.rows.evidence, self._truth, self.notes)
        noisy = replace(self.encoded, evidence=evidence)
        sites = {name: noisy.site(name, own) for name, own in self._final_rows.items()}
        return self._with_graphs(sites, noisy.graph) if noisy.graph else sites

    def scorer(self, spec: ModelSpec) -> Scorer:
        dataset, truth, by_site = self.encoded, self._truth, self._final_rows.items()
        truths = {n: Truth.of(self.sites[n], truth[own]) for n, own in by_site if truth is not None}
        nodes = {name: dataset.graph.test_labels[own] for name, own in by_site if dataset.graph}
        test = dataset.test_features, dataset.test_labels, self._test_sites(spec)
        return Scorer(spec, self.config, *test, list(self._final_rows), truths, nodes)

    def _test_sites(self, spec: ModelSpec) -> Names:
        """Return each test row's site, or "" if it has none."""
        dataset = self.encoded
        cells = dataset.cells
        if self.site or not cells:
            return np.full(len(dataset.test_labels), self.site or "", object)
        is_own_table = cells.test.frame is cells.table.frame  # and not that of data.test
        if spec.names_sites or not is_own_table:
            return sites_of_rows(cells.test, spec)
        # The rows were shared out here. A site has been given test rows only if it audits them.
        holders = np.full(dataset.source_rows, "", object)
        for name, rows in self.site_rows.items():
            holders[cells.table.picked[rows]] = name
        return holders[cells.test.picked]

    @cached_property
    def _final_rows(self) -> Mapping[str, Indices]:
        together = self.config.strategy.name == "pooled"
        return pooled(self.site_rows, self.notes) if together else self.site_rows

    @cached_property
    def _truth(self) -> Labels | None:
        """Labels that get noise on purpose are scored against what they were before."""
        noisy = self.rows.truth is None and self.config.noise.kind != "none"
        return single_labels(self.rows.evidence) if noisy else self.rows.truth

    def _noisy_evidence(self) -> Evidence:
        """Return the evidence of all rows, after each site's noise. Decided labels are spared."""
        dataset, noise, seed = self.encoded, self.config.noise, self.config.data_seed
        everyone = in_order(self.config.sites.names or ()) or list(self.site_rows)
        drawn = self._rates(everyone, generator(seed, "noise rates"))
        rates, evidence = dict(zip(everyone, drawn, strict=True)), dataset.evidence.copy()
        matrix = transition_matrix(noise, dataset.classes)
        for name, own in self.site_rows.items():
            # Rows that are only audited draw apart, so that auditing them changes no other label.
            is_held = own >= dataset.trained
            for purpose, rows in [("noise", own[~is_held]), ("held rows' noise", own[is_held])]:
                if len(rows):
                    given = evidence[rows], dataset.features[rows]
                    evidence[rows] = add_label_noise(
                        noise, rates[name], *given, seed, name, matrix, purpose
                    )
        return dataset.decisions.applied(evidence) if dataset.decisions else evidence

    def _rates(self, holders: list[str], rng: np.random.Generator) -> Iterable[float]:
        if not (noise := self.config.noise).rates or noise.kind == "none":
            return site_rates(noise, len(holders), rng)
        count = self.config.sites.count  # some of so many may hold no rows
        dealt = count and set(holders) <= set(numbered_sites(count))
        rates = named_rates(noise.rates, numbered_sites(count) if count and dealt else holders)
        return [rates[name] for name in holders]

    def _with_graphs(self, sites: dict[str, SiteData], graph: DatasetGraph) -> dict[str, SiteData]:
        honour, edges = self.config.sites.crossing == "honour", graph.edges.nnz // 2
        parts = site_graphs(graph.edges, list(self._final_rows.values()), honour)
        if crossing := edges - sum(part.inner.nnz for part in parts) // 2:
            fate = "honoured" if honour else "dropped; sites.crossing=honour would use them"
            self.notes.append(f"{crossing:,} of {edges:,} edges cross sites and are {fate}.")
        if (values := parts[0].slots.shape[1] * len(self.rows.classes)) > MAX_BOUNDARY_VALUES:
            raise InputError(
                f"sites.crossing=honour: boundary nodes × classes is {values:,}; "
                f"the limit is {MAX_BOUNDARY_VALUES:,}."
            )
        return {
            name: replace(site, graph=part, stopping=graph.stopping[self._final_rows[name]])
            for (name, site), part in zip(sites.items(), parts, strict=True)
        }


def rebuilt_sites(config: Config, spec: ModelSpec) -> dict[str, SiteData]:
    """Read the sites of a run that has been opened elsewhere. Nothing is downloaded or scored."""
    data = config.data.model_copy(update={"download": False})
    schema = DataSchema(**{name: getattr(spec, name) for name in DataSchema.model_fields})
    return NoisyDataset(config.model_copy(update={"data": data}), None, []).given(schema).sites


def cleaned(given: Evidence, truth: Labels | None, notes: list[str]) -> Evidence:
    """Return the source's evidence, with the true label for each labelled row that has one."""
    if truth is None:
        raise InputError(
            "strategy.name=clean trains on the true labels, and this data has none. "
            "Set data.true-label or noise.kind."
        )
    notes.append("As a reference, the sites train on the true labels.")
    classes = given.shape[1]
    known = is_informative(given) & (truth != NO_LABEL) & (truth < classes)
    return np.where(known[:, None], from_labels(truth, classes), given)


def pooled(site_rows: Mapping[str, Indices], notes: list[str]) -> dict[str, Indices]:
    """Return one site that holds the rows of all."""
    notes.append(f"As a reference, one site holds the rows and labels of all {len(site_rows)}.")
    return {"pooled": np.sort(np.concatenate(list(site_rows.values())))}
