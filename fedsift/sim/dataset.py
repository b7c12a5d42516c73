"""What a simulation adds to the data's pipeline: it shares out the rows, and adds noise."""

from dataclasses import replace

import numpy as np
from typing_extensions import override

from fedsift.client.dataset import LocalDataset, SiteRows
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
from fedsift.core.notes import add_note, discard_notes
from fedsift.core.seeds import generator
from fedsift.data.array_types import Names
from fedsift.data.dataset import DataSchema, Dataset, DatasetGraph
from fedsift.data.site_data import SiteData
from fedsift.data.tables import Table
from fedsift.evaluation.outcomes import Truth
from fedsift.evaluation.scoring import Scorer
from fedsift.models.inference.site_offsets import sites_of_rows
from fedsift.models.spec import ModelSpec
from fedsift.sim.graphs import rewire, share_between, site_graphs
from fedsift.sim.open_set import source_classes, with_open_set, without_outside_rows
from fedsift.sim.partitions import rows_by_site
from fedsift.sim.site_noise import SiteNoise
from fedsift.sim.validation import NoisyValidation, noisy_validation

MAX_BOUNDARY_VALUES = 2**25  # boundary nodes × classes, which the sites of a graph exchange


class NoisyDataset(LocalDataset):
    """A process's data, shared among simulated sites and with noise added.

    A deployed site has one too, as it may add noise to its own rows and be scored on them.
    """

    def scorer(self, spec: ModelSpec, config: Config) -> Scorer:
        """Return the scorer, which gets the test rows and the true labels."""
        schema = schema_of(spec)
        dataset = self.encoded(schema)
        sites = self.sites(schema)
        site_rows = self.site_rows(schema)
        final_rows = _training_sites(dataset, site_rows, self.config)
        true_labels = _true_labels(dataset, self.config)

        truths = {}
        test_nodes = {}
        for name, places in final_rows.items():
            if true_labels is not None:
                truths[name] = Truth.of(sites[name], true_labels[places])
            if dataset.graph:
                test_nodes[name] = dataset.graph.test_labels[places]
        scorer = Scorer(
            spec,
            config,
            features=dataset.test_features,
            labels=dataset.test_labels,
            test_sites=self._test_sites(dataset, site_rows, spec),
            site_names=list(final_rows),
            truths=truths,
            test_nodes=test_nodes,
        )
        if not dataset.validation:
            return scorer
        validation = noisy_validation(dataset, site_rows, self.config, self.frames)
        return _on_noisy_labels(scorer, validation, dataset, final_rows)

    @override
    def _label_and_split(self, schema: DataSchema) -> Dataset:
        if not self.config.noise.open_set:
            return _with_edge_noise(super()._label_and_split(schema), self.config)
        # The rows are split with all classes, the outside ones last. Those are then cut off.
        source = self.read()
        labelled = self.laid_out(schema) if isinstance(source, Table) else source
        all_classes = source_classes(labelled, self.config.data)
        outside_last = schema.classes + [name for name in all_classes if name not in schema.classes]
        dataset = super()._label_and_split(schema.model_copy(update={"classes": outside_last}))
        dataset = with_open_set(dataset, len(schema.classes), self.config.data_seed)
        return _with_edge_noise(dataset, self.config)

    @override
    def _share(self, dataset: Dataset) -> SiteRows:
        if self.site:
            return super()._share(dataset)
        return rows_by_site(dataset, self.config, self.frames)

    @override
    def _make_sites(self, dataset: Dataset, site_rows: SiteRows) -> dict[str, SiteData]:
        config = self.config
        evidence = _noisy_evidence(dataset, site_rows, config)
        if config.strategy.name == "clean":
            evidence = _true_evidence(dataset, config)
            add_note("As a reference, the sites train on the true labels.")
        if config.is_pooled:
            add_note(f"As a reference, one site holds the rows and labels of all {len(site_rows)}.")
        final_rows = _training_sites(dataset, site_rows, config)
        sites = super()._make_sites(replace(dataset, evidence=evidence), final_rows)
        if dataset.graph:
            return _with_graphs(sites, final_rows, dataset.graph, len(dataset.classes), config)
        return sites

    def _test_sites(self, dataset: Dataset, site_rows: SiteRows, spec: ModelSpec) -> Names:
        """Return each test row's site, or "" if it has none."""
        cells = dataset.cells
        if self.site or not cells:
            return np.full(len(dataset.test_labels), self.site or "", object)
        is_from_data_test = cells.test.frame is not cells.table.frame
        if spec.names_sites or is_from_data_test:
            return sites_of_rows(cells.test, spec)
        # The rows were shared out here. A site has been given test rows only if it audits them.
        holders = np.full(dataset.source_rows, "", object)
        for name, places in site_rows.items():
            holders[cells.table.positions[places]] = name
        return holders[cells.test.positions]


def schema_of(spec: ModelSpec) -> DataSchema:
    """Return how the sites of an opened run read their rows."""
    return DataSchema(**{name: getattr(spec, name) for name in DataSchema.model_fields})


def rebuilt_sites(config: Config, spec: ModelSpec) -> dict[str, SiteData]:
    """Read the sites of a run that has been opened elsewhere. Nothing is downloaded or scored."""
    data = config.data.model_copy(update={"download": False})
    dataset = NoisyDataset(config.model_copy(update={"data": data}), frozen=None)
    with discard_notes():  # the run has them already
        return dataset.sites(schema_of(spec))


def _on_noisy_labels(
    scorer: Scorer, validation: NoisyValidation, dataset: Dataset, site_rows: SiteRows
) -> Scorer:
    """Return the scorer with the validation rows' noisy labels, in place of their true ones."""
    if dataset.graph:
        assert dataset.validation
        labels = np.full(len(dataset.rows), NO_LABEL)
        labels[dataset.validation.places] = validation.labels
        candidates = np.zeros_like(dataset.evidence)
        candidates[dataset.validation.places] = validation.evidence
        return replace(
            scorer,
            test_nodes={name: labels[nodes] for name, nodes in site_rows.items()},
            node_candidates={name: candidates[nodes] for name, nodes in site_rows.items()},
        )
    labelled = np.flatnonzero(validation.labels != NO_LABEL)
    return replace(
        scorer,
        features=dataset.test_features[labelled],
        labels=validation.labels[labelled],
        candidates=validation.evidence[labelled],
        test_sites=validation.sites[labelled],
    )


def _training_sites(dataset: Dataset, site_rows: SiteRows, config: Config) -> SiteRows:
    """Return the sites that train. Under ``sites.pooled``, one holds the rows of all."""
    if config.strategy.name == "clean" and config.noise.open_set and not dataset.graph:
        site_rows = without_outside_rows(site_rows, dataset)
    if not config.is_pooled:
        return site_rows
    return {"pooled": np.sort(np.concatenate(list(site_rows.values())))}


def _true_labels(dataset: Dataset, config: Config) -> Labels | None:
    """Return the true labels, if known. Under added noise, they are the labels that were read."""
    if dataset.truth is None and config.noise.changes_labels():
        return single_labels(dataset.evidence)
    return dataset.truth


def _true_evidence(dataset: Dataset, config: Config) -> Evidence:
    """Return the evidence, with the true label for each labelled row that has one.

    Under ``noise.open-set``, a row of an outside class has no right label. A graph keeps such a
    node, without a label.
    """
    truth = _true_labels(dataset, config)
    if truth is None:
        raise InputError(
            "strategy.name=clean trains on the true labels, and this data has none. "
            "Set data.true-label or noise.kind."
        )
    evidence = dataset.evidence
    classes = len(dataset.classes)
    if config.noise.open_set:
        evidence = evidence | (truth >= classes)[:, None]
    has_truth = is_informative(evidence) & (truth != NO_LABEL) & (truth < classes)
    return np.where(has_truth[:, None], from_labels(truth, classes), evidence)


def _noisy_evidence(dataset: Dataset, site_rows: SiteRows, config: Config) -> Evidence:
    """Return the evidence of all rows, after each site's noise. Decided labels are spared."""
    noise = SiteNoise(config, list(site_rows), dataset.classes)
    evidence = dataset.evidence.copy()
    for name, places in site_rows.items():
        # Rows that are only audited have their own draws, so auditing them changes no other label.
        is_held = places >= dataset.trained
        for purpose, rows in [("noise", places[~is_held]), ("held rows' noise", places[is_held])]:
            evidence[rows] = noise.add(name, evidence[rows], [(dataset.features, rows)], purpose)
    if dataset.graph and not config.noise.stopping_nodes:
        evidence[dataset.graph.stopping] = dataset.evidence[dataset.graph.stopping]
    if dataset.decisions:
        return dataset.decisions.applied(evidence)
    return evidence


def _with_edge_noise(dataset: Dataset, config: Config) -> Dataset:
    """Rewire the share ``noise.edges`` of a graph's edges."""
    graph = dataset.graph
    if not (graph and config.noise.edges):
        return dataset
    rng = generator(config.data_seed, "edges")
    edges = rewire(graph.edges, dataset.strata, config.noise.edges, rng)
    before = share_between(graph.edges, dataset.strata)
    after = share_between(edges, dataset.strata)
    add_note(f"Rewiring took the edges between classes from {before:.1%} to {after:.1%}.")
    return replace(dataset, graph=replace(graph, edges=edges))


def _with_graphs(
    sites: dict[str, SiteData],
    site_rows: SiteRows,
    graph: DatasetGraph,
    class_count: int,
    config: Config,
) -> dict[str, SiteData]:
    """Give each site its part of the graph."""
    honour = config.sites.crossing == "honour"
    parts = site_graphs(graph.edges, list(site_rows.values()), honour)
    edges = graph.edges.nnz // 2
    crossing = edges - sum(part.inner.nnz for part in parts) // 2
    if crossing:
        fate = "honoured" if honour else "dropped; sites.crossing=honour would use them"
        add_note(f"{crossing:,} of {edges:,} edges cross sites and are {fate}.")
    boundary_values = parts[0].slots.shape[1] * class_count
    if boundary_values > MAX_BOUNDARY_VALUES:
        raise InputError(
            f"sites.crossing=honour: boundary nodes × classes is {boundary_values:,}; "
            f"the limit is {MAX_BOUNDARY_VALUES:,}."
        )
    return {
        name: replace(site, graph=part, stopping=graph.stopping[site_rows[name]])
        for (name, site), part in zip(sites.items(), parts, strict=True)
    }
