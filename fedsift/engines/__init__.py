"""Where a simulation's sites run: in this process, on workers or on Ray. Start at `launch`.

`choice` picks the engine, and every engine runs the same `worker`. `spawned` starts new processes
for it, and `on_ray` starts actors. On a cluster, `node_rows` and `site_files` bring the sites' rows
and files to the workers.
"""
