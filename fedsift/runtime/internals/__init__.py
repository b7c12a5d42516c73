"""Every use of what Flower and Ray do not document, so that an upgrade can break only this folder.

`flower` serves any run, `ray` a simulation on Ray, and `superlink` and `supernode` a deployment.
Each use states its reason, and tests/runtime/test_internals.py checks what it assumes.
"""
