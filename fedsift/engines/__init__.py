"""Where a simulation's sites run: in this process, on workers or on Ray. Start at `launch`."""
