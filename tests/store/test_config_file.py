"""config.toml says where each value came from, and parses to the same settings."""

import tomllib
from pathlib import Path

import pytest

import fedsift
from fedsift.config.origins import Origin
from fedsift.config.parse import parse
from fedsift.config.sources import gather
from fedsift.store.config_file import all_settings, read_settings, write_config

SMALL = {"engine": "local", "rounds": 3, "sites.count": 3, "data.limit": 90}


def comments(folder):
    """Return the origin in each line's comment, under the line's table and name."""
    origins = {}
    table = ""
    for line in Path(folder, "config.toml").read_text("utf-8").split("\n"):
        if line.startswith("["):
            table = line.strip("[]") + "."
        elif "  # " in line:
            origins[table + line.partition(" = ")[0]] = Origin(line.rpartition("  # ")[2])
    return origins


def test_comments_change_no_value_even_among_lists_mappings_and_odd_text(tmp_path):
    settings = {
        "data.path": ["a.csv", "b.csv"],
        "data.label": 'x = "1"\n[y] \u2028z #',
        "sites.trainers": {"St. Mary [2]": "ce"},
        "strategy.name": "fedavg",
        "noise.matrix": [[0.9, 0.1], [0.2, 0.8]],
    }
    config = parse(settings)
    write_config(tmp_path, config)

    written = tomllib.loads((tmp_path / "config.toml").read_text("utf-8"))
    assert written == {"format": 1} | all_settings(config)
    origins = comments(tmp_path)
    for key in ("data.path", "data.label", "noise.matrix", 'sites.trainers."St. Mary [2]"'):
        assert origins[key] is Origin.USER
    assert origins["noise.kind"] is Origin.IMPLIED
    assert origins["rounds"] is Origin.SCHEMA


def test_a_run_names_the_origin_of_every_value(run):
    out = run(SMALL)["out"]
    origins = comments(out)
    assert origins.keys() == gather(Path(out, "config.toml")).keys()
    expected = {
        "rounds": Origin.USER,
        "data.name": Origin.IMPLIED,
        "strategy.name": Origin.SCHEMA,
        "privacy.level": Origin.SCHEMA,
        "model.hidden": Origin.MODEL,
        "model.name": Origin.AUTO,
        "trainer.name": Origin.AUTO,
        "device": Origin.AUTO,
    }
    assert {key: origins[key] for key in expected} == expected


def test_the_data_the_trainer_and_the_strategy_are_named(run, blobs, saved):
    settings = saved(blobs(list("abc") * 30)) | {"engine": "local", "rounds": 2}
    origins = comments(run(settings, "strategy.name=sift")["out"])
    assert origins["sites.count"] is Origin.DATA
    assert origins["model.name"] is Origin.STRATEGY
    origins = comments(run(SMALL, "trainer.name=coteaching")["out"])
    assert origins["model.twin"] is Origin.TRAINER
    assert origins["strategy.name"] is Origin.IMPLIED


def test_resuming_keeps_the_comments(tmp_path):
    def interrupt(line):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fedsift.run(SMALL, out=tmp_path, on_round=interrupt)
    before = (tmp_path / "config.toml").read_bytes()
    fedsift.run("sites.quorum=1", out=tmp_path, resume=True)
    assert (tmp_path / "config.toml").read_bytes() == before


def test_no_migration_changes_a_current_file(tmp_path):
    write_config(tmp_path, parse({}))
    assert read_settings(tmp_path) == gather(tmp_path / "config.toml")
