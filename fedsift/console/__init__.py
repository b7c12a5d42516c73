"""What the terminal shows.

Start with `progress`, which has a run's live display and its closing summary. `listing` is
``fedsift list``. The sentences that the pages share with the terminal are in `fedsift.reports`.
"""
