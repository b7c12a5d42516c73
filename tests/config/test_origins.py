"""A config remembers where its values came from, which changes nothing else about it."""

import pickle

from fedsift.config.origins import Layer, Origin
from fedsift.config.parse import parse, parse_layers


def test_the_user_wins_over_a_preset():
    config = parse({"strategy.published": True, "rounds": "7"})
    origins = config.origins()
    assert (config.rounds, origins["rounds"]) == (7, Origin.USER)
    assert (config.model.name, origins["model.name"]) == ("resnet18", Origin.PRESET)
    assert origins["sites.count"] is Origin.IMPLIED


def test_the_first_layer_wins_and_the_other_origins_are_kept():
    config = parse({"rounds": 7})
    changed = parse_layers([*config.layers(), Layer(Origin.TRAINER, {"rounds": 9, "seed": 3})])
    assert changed.flat() == config.flat() | {"seed": 3}
    assert changed.origins() == config.origins() | {"seed": Origin.TRAINER}


def test_a_value_that_is_put_in_later_counts_as_automatic():
    config = parse({"device": "auto", "engine": "local"})
    origins = config.model_copy(update={"device": "cpu", "engine": "local"}).origins()
    assert (origins["device"], origins["engine"]) == (Origin.AUTO, Origin.USER)


def test_origins_affect_neither_equality_nor_dumps():
    config = parse({"trainer.name": "ce"})
    repeated = parse(config.flat())
    assert repeated.origins() != config.origins()
    assert repeated == config
    assert hash(repeated) == hash(config)
    assert repeated.model_dump_json() == config.model_dump_json()
    assert pickle.loads(pickle.dumps(config)).origins() == config.origins()
