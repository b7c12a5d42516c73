"""A deployment under Docker.

Start with `compose`, which writes the compose file, and `image`, which writes what it builds. In a
container, the `entrypoint` runs first, and `file_copy` brings an edited file to its service.
"""
