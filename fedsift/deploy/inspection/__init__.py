"""The commands that only look: ``check`` is in `site_check`, and ``status`` in `status_report`.

Both ask the gate through `connectivity`. `data_check` reads a site's data into a `check_report`,
for ``check`` and for the `start_check` of a site's service.
"""
