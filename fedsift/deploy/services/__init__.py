"""A deployment's services, and how ``fedsift deploy up`` runs them.

Start with `definition`, which Docker Compose shares. `local` runs the services as child
`processes`, which its `launcher` forks.

`submit` and `site` are the code of those two services, and `executor` forks each run's ServerApp
beside the SuperLink. The gate is in `deploy.network`. `demo` is the deployment that needs no
folder, and `proxy` has the services reach each other directly.
"""
