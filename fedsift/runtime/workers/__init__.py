"""The processes and Ray actors on which work runs. Start at `worker_pool`.

Runs and sweeps share `WorkerPool` on one machine. They use Ray only for what that pool cannot do:
other machines, GPUs and Windows. Ray is not used everywhere, as it takes about 10 seconds to start,
which is longer than a small run. All workers share one rule for stalls (`stalls`), and one way to
receive the user's code (`user_code`).
"""
