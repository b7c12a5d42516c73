"""The command lines of ``fedsift deploy``.

Start with `main`, which has ``init`` and ``up``, and adds the commands of `members`, `inspection`
and `services`. Each imports what it needs when it is called, so that ``--help`` is quick.
"""
