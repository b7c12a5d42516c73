"""The audit across sites: the tasks that carry its sums, and the server code that calls them.

`judge.fit_judge` comes first, then `teaching.teach` if there are decisions, and last `audit`.
"""
