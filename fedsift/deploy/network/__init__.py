"""The way between a site and the SuperLink.

At the server, the `gate` forwards the calls of those keys that its `admission` knows. At a site, a
`connection` keeps pulling messages, through a `gate_client`. The calls themselves are Flower's:
see `runtime.internals.fleet`.
"""
