from torch import nn

from fedsift.plugin import Aggregator


def partly_frozen(shape, outputs):
    frozen = nn.Linear(shape[0], 8).requires_grad_(False)
    return nn.Sequential(frozen, nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs))


class Remembering(Aggregator):
    memory = ("moments", "round", "seen")
    moments, round, seen = {}, 0, frozenset()

    def combined(self, round, changes, rows):
        assert (self.round, len(self.seen)) == (round - 1, round - 1)
        first = next(iter(changes.values()))
        self.moments = {name: t + self.moments.get(name, 0) / 2 for name, t in first.items()}
        self.round, self.seen = round, {*self.seen, round}
        return {n: first[n] if "running" in n else t for n, t in self.moments.items()}
