"""What a deployment's folders hold, and how it is read and written.

Start with `manifest`, which is deployment.toml. `keys` lists the files under keys/, of which
`certificates` makes the server's, and `roster` reads the sites'. `progress_file` says how far the
latest run is.
"""
