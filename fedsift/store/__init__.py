"""The files that a run leaves behind. Each is written atomically, and has a format version.

Start at `run_folder` for the server's files, and at `site_folder` for a site's. `claim` decides
whether a folder may be used or resumed. Most other modules own one file each, and are named for it.
All write through `files`, and only `migrations` converts what earlier releases stored.
"""
