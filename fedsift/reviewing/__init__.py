"""Working with a finished run's audit: the review page, and checking new rows."""
