"""A mistyped metric is refused before any cell runs, and a method's own is not."""

import pytest

import fedsift
from fedsift import InputError, plugin
from fedsift.store.result_file import read_metrics
from fedsift.sweeps.metrics import KNOWN_NAMES, curves, final_metrics
from fedsift.sweeps.plan import read_plan


class Mine(plugin.Trainer):
    def loss(self, network, batch):
        return self.strategy_loss(network(batch.rows), batch.targets)


def check(metric, trainer="ce", **parts):
    sweep = {"metric": metric, "base": {"trainer.name": trainer}, **parts}
    return read_plan(sweep, out="unused").layout


@pytest.mark.parametrize("trainer", ["ce", Mine])
@pytest.mark.parametrize(
    ("typo", "meant"), [("acuracy", "accuracy"), ("labels.wrong_aftr", "labels.wrong_after")]
)
def test_a_typo_in_a_standard_name_is_refused(typo, meant, trainer):
    with pytest.raises(InputError, match=f"{typo}'. Did you mean '{meant}'"):
        check(typo, trainer)


@pytest.mark.parametrize("trainer", ["ce", "proden"])
@pytest.mark.parametrize("metric", ["f1", "auroc", "confidence", "counts", "place", ""])
def test_the_methods_that_come_with_fedsift_have_no_other_metrics(metric, trainer):
    with pytest.raises(InputError, match="no run will have"):
        check(metric, trainer)


def test_the_metrics_of_a_table_are_checked_too():
    with pytest.raises(InputError, match="'acuracy'"):
        read_plan({"tables": {"main": {"metrics": ["acuracy"]}}}, out="unused")


@pytest.mark.parametrize("metric", ["orthogonality", "residual", "seconds", "decisions.changed"])
def test_what_fedsift_reports_is_accepted(metric):
    assert check(metric).metric == metric


@pytest.mark.parametrize("metric", ["confidence", "recall_a", "site_loss"])
def test_the_users_method_may_log_any_name(metric):
    assert check(metric, Mine).metric == metric


def test_a_title_tells_the_users_metric_from_a_typo():
    with pytest.raises(InputError, match=r"give it a title under \[names\]"):
        check("accuracy_2", Mine)
    assert check("accuracy_2", Mine, names={"accuracy_2": "Second head"}).metric == "accuracy_2"


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    ["strategy.name=fedcova", "strategy.name=fedcorr", "trainer.name=dpcls noise.kind=candidates"],
)
def test_every_number_of_a_run_is_a_known_name(method, tmp_path):
    small = ["data.limit=200", "sites.count=2", "rounds=4", "engine=local"]
    result = fedsift.run(*method.split(), *small, out=tmp_path / "run")
    by_round = curves(read_metrics(tmp_path / "run"))

    reported = {*by_round, *final_metrics(result, by_round)}
    assert reported - set(KNOWN_NAMES) == {"format"}  # the version of result.json
