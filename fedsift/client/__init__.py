"""What runs where the rows are. Start at `node`, which answers the server's calls.

- `dataset` reads a site's data while a run is opened, and `hosted_site` holds it from then on.
- `context` is what a task is given, and has a site's local training. `trainers` supply the loss.
- `shared_model` is the model in a request, and `training` makes a site's update from it.
- `cohorts` trains many small simulated sites at once.
- `fixed_tensors` and `fixed_tasks` give a site the network's frozen tensors, once for the run.
- `transcript` records what a site has received and sent.
"""
