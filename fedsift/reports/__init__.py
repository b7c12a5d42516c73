"""A result for people to read: pages, charts and wording. Start at `summary` or `report`."""
