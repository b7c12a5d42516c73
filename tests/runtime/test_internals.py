"""What runtime/internals assumes of Flower and Ray. A failure here means that one has changed.

deploy/network/test_connection.py makes the calls of a deployment against a real SuperLink, and
engines/test_on_ray.py checks that Ray stays quiet.
"""

import ast
import inspect
from pathlib import Path

import pytest
import ray
import torch
from flwr.app import Message, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvgM

import fedsift
from fedsift.core.strategy import to_record
from fedsift.runtime.internals import flower
from fedsift.strategies.from_flower import aggregate_with_flower

PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy", "ray"}
PUBLIC |= {"ray.util.scheduling_strategies"}


@pytest.mark.slow
def test_only_runtime_internals_imports_what_is_not_public_and_nothing_imports_mock():
    for path in Path(fedsift.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        imported |= {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
        private = {name for name in imported if name.split(".")[0] in ("flwr", "ray")} - PUBLIC
        assert not private or path.parent.name == "internals", path
        assert not [name for name in imported if name.startswith("unittest")], path


def test_a_message_takes_its_sender_and_its_id_from_where_we_put_them():
    from flwr.common.constant import SUPERLINK_NODE_ID

    flower.act_as_server(flower.Run.create_empty(run_id=7))
    message = Message(RecordDict(), 5, "query")
    flower.set_message_id(message, "mine")
    reply = Message(RecordDict(), reply_to=message).metadata
    assert (reply.run_id, reply.dst_node_id) == (7, SUPERLINK_NODE_ID)
    assert reply.reply_to_message_id == "mine"


@pytest.mark.parametrize("create", [lambda: FedAvgM(server_momentum=0.5), FedAdam])
def test_a_restored_server_optimiser_steps_like_one_that_was_kept(create):
    flower.act_as_server(flower.Run.create_empty(run_id=1))

    def steps(renewed, restored):
        strategy, weights, state = create(), {"w": torch.ones(3)}, {}
        for round in (1, 2, 3):
            strategy = create() if renewed else strategy
            flower.restore_optimizer(strategy, round, to_record(weights), state if restored else {})
            weights = aggregate_with_flower(strategy, round, [{"w": torch.arange(3.0) * round}])
            state = flower.optimizer_state(strategy)
        return weights["w"].tolist()

    assert steps(True, True) == steps(False, False) != steps(True, False)


def test_ray_still_has_the_switches_that_keep_it_quiet():
    from ray._private import ray_constants

    assert {"ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV"} <= vars(ray_constants).keys()
    assert '"_temp_dir"' in inspect.getsource(ray.init)
    usage = Path(ray.__file__).parent / "dashboard/modules/usage_stats/usage_stats_head.py"
    assert "ray_bootstrap_config.yaml" in usage.read_text("utf-8")
