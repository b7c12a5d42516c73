"""A result for people to read: pages, charts and wording.

Start at `summary`, whose sentences the terminal and the pages share. `noise_wording`, `guarantee`
and `next_steps` add to them. `report` is the run's page and `site_page` a site's. Both are built on
`html`, and `line_charts` draws the report's charts.
"""
