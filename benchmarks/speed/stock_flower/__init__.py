"""A plain FedAvg app in stock Flower's deployment, for `speed.exchanges`. Start at `deployment`.

Flower starts a process for each message, so the `client` imports only Flower and NumPy.
"""
