"""Strategies, which decide what the sites exchange and how the server combines it.

Each has a file or a package with its site tasks, its state and its round. Start with `fedavg`,
which most others extend. `choice` finds a run's strategy. `participants`, `stopping`, `aggregator`,
`from_flower`, `public_data` and `rows_aside` are parts that several can use.
"""
