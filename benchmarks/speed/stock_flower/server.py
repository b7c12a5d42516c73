"""The ServerApp: it times rounds of Flower's FedAvg for each model, with two ways to wait."""

import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context, Message
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

Exchange = Callable[[Grid, Iterable[Message]], Iterable[Message]]

app = ServerApp()


def send_and_receive(grid: Grid, messages: Iterable[Message]) -> Iterable[Message]:
    """Wait for the replies as Flower's strategies do, which is to look every three seconds."""
    return grid.send_and_receive(messages)


def poll_often(grid: Grid, messages: Iterable[Message]) -> Iterable[Message]:
    """Wait for the replies as a user could who writes the loop, looking ten times a second."""
    awaited = set(grid.push_messages(messages))
    replies = []
    while awaited:
        time.sleep(0.1)
        replies += grid.pull_messages(awaited)
        awaited -= {reply.metadata.reply_to_message_id for reply in replies}
    return replies


EXCHANGES = {"stock Flower": send_and_receive, "stock Flower, polling often": poll_often}


def time_rounds(grid: Grid, exchange: Exchange, shapes: list, sites: int, rounds: int) -> float:
    """Train weights of these shapes at all sites, and return the mean seconds of a round."""
    rng = np.random.default_rng(0)
    arrays = ArrayRecord([0.01 * rng.standard_normal(shape, np.float32) for shape in shapes])
    fedavg = FedAvg(min_train_nodes=sites, min_available_nodes=sites)
    started = time.monotonic()
    for number in range(1, rounds + 1):
        messages = fedavg.configure_train(number, arrays, ConfigRecord(), grid)
        replies = list(exchange(grid, messages))
        if sum(reply.has_content() for reply in replies) != sites:
            raise RuntimeError(f"Not every site has trained: {replies}")
        arrays, _ = fedavg.aggregate_train(number, replies)
    return (time.monotonic() - started) / rounds


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Read work.json in the run config's folder, and write seconds.json beside it."""
    folder = Path(str(context.run_config["folder"]))
    work = json.loads((folder / "work.json").read_text())
    # In the first round, the sites connect and fetch the app.
    first_shapes = next(iter(work["shapes"].values()))
    time_rounds(grid, poll_often, first_shapes, work["sites"], rounds=1)

    timings = []
    for model, shapes in work["shapes"].items():
        for runner, exchange in EXCHANGES.items():
            seconds = time_rounds(grid, exchange, shapes, work["sites"], work["rounds"])
            timings.append({"model": model, "runner": runner, "seconds": seconds})
    (folder / "seconds.json").write_text(json.dumps(timings))
