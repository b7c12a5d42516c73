"""The processes and Ray actors on which work runs. Start at `worker_pool`."""
