"""Run fedsift with each site in a process of its own, on its own machine if need be.

A deployment has four kinds of service::

    submit ──► SuperLink ◄── gate ◄── site, site, ...

``submit`` starts the run and follows it. Flower's SuperLink runs the ServerApp and holds its
messages. The gate is the only service that sites can reach. A site is a SuperNode and a ClientApp.

Start with `services`, which defines them, and `commands`, which has their command lines. Then:

- Setting up: `creation` writes a deployment's folder, with its `manifest`, `keys` and `compose`.
- Starting: Docker Compose runs the services, or `local` does, as child `processes` that its
  `launcher` forks. Beside the SuperLink, the `executor` forks each run's ServerApp.
- In a container: the `entrypoint` runs first, and `file_copy` brings edited files to a service.
- The services' own code: `submit`, `gate` and `site`.
- The run: `server` and `host` are its two ends, `protocol` is what they say to each other, and
  `rules` is what a site insists on.
"""
