"""The apps as Flower runs them: on several nodes, with every message serialised."""

import json

import pytest
from flwr.app import Context, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto

from benchmarks.flower import private_flower
from fedsift import InputError
from fedsift.apps import _simulated_node, client_app, server_app
from fedsift.engines.grid import WorkerGrid


def test_flwr_run_completes_and_gives_the_local_result(run, ways, tmp_path_factory, tmp_path):
    settings = ways["mixed"] | {"out": str(tmp_path / "out")}
    with private_flower(tmp_path_factory.mktemp("home")) as flwr:
        status, log = flwr(" ".join(f"{k}={json.dumps(value)}" for k, value in settings.items()))

    assert status == "finished:completed", log
    result, local = json.loads((tmp_path / "out/result.json").read_text()), run(ways["mixed"])
    assert result["accuracy"] == pytest.approx(local["accuracy"], abs=0.01)
    assert result["model_sha256"] == local["model_sha256"]
    assert len(list(tmp_path.glob("out/sites/*/audit.csv"))) == len(local["sites"])


def on_three_nodes(run_config):
    """Run the apps in this process. As under Flower, a node is built anew for each message."""

    def wire(message):
        return message_from_proto(message_to_proto(message))

    def send(message):
        _simulated_node.cache_clear()
        context = Context(1, message.metadata.dst_node_id, {}, RecordDict(), run_config)
        reply = wire(client_app(wire(message), context))
        return lambda: reply

    server_app(WorkerGrid([send] * 3), Context(1, 1, {}, RecordDict(), run_config))


@pytest.mark.parametrize("way", ["ridge", "graph"])
def test_serialised_messages_give_the_local_result(run, ways, tmp_path, way):
    on_three_nodes(ways[way] | {"out": str(tmp_path / "out")})
    result = json.loads((tmp_path / "out/result.json").read_text())
    assert result["model_sha256"] == run(ways[way])["model_sha256"]


def test_a_bad_setting_in_a_config_file_stops_the_server(tmp_path):
    (tmp_path / "bad.toml").write_text("noise.rate = 2")
    with pytest.raises(InputError, match=r"noise\.rate"):
        on_three_nodes({"config": str(tmp_path / "bad.toml"), "out": str(tmp_path / "out")})
    assert not (tmp_path / "out").exists()
