"""The ClientApp: one step of gradient descent for a network with one hidden layer, in NumPy."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

LEARNING_RATE = 0.1

app = ClientApp()


@app.train()
def train(message: Message, context: Context) -> Message:
    """Take one step on all of the site's rows, and return the new weights."""
    with np.load(str(context.node_config["data"])) as site:
        rows = site["rows"]
        labels = site["labels"]
    first, second = message.content["arrays"].to_numpy_ndarrays()

    hidden = np.maximum(rows @ first, 0)
    logits = hidden @ second
    odds = np.exp(logits - logits.max(1, keepdims=True))
    logit_gradient = odds / odds.sum(1, keepdims=True)
    logit_gradient[np.arange(len(labels)), labels] -= 1
    logit_gradient /= len(labels)
    hidden_gradient = (logit_gradient @ second.T) * (hidden > 0)

    weights = [
        first - LEARNING_RATE * (rows.T @ hidden_gradient),
        second - LEARNING_RATE * (hidden.T @ logit_gradient),
    ]
    content = {
        "arrays": ArrayRecord(weights),
        "metrics": MetricRecord({"num-examples": len(labels)}),
    }
    return Message(RecordDict(content), reply_to=message)
