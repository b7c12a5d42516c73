"""Every use of what Flower and Ray do not document, so that an upgrade can break only this folder.

`flower` serves any run, and `ray` a simulation on Ray. The others serve a deployment:

- `parcels` packs a message for Flower's protocol, in as few pieces as that allows.
- `fleet` is a site's client of the SuperLink, `link_grid` is the ServerApp's, and `control` is the
  one that starts runs and registers nodes.
- `superlink` runs the SuperLink, so that a pull waits for its message.
- `superexec` takes a submitted run from the SuperLink, and runs its ServerApp.

Each use states its reason, and a test checks what it assumes: see
tests/runtime/test_internals.py.
"""
