"""What runs on the server: opening a run, its round loop and its result.

Start at `opening`, which agrees with the sites on their data and fills in the defaults. `app` is
the ServerApp. It takes the opened run as a `job.Job`, calls `rounds.train`, and has `result`
write the outcome.
"""
