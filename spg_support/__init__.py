"""What the command adds to spg.py and tasks.py. It is handed what it needs of them.

It imports them only for their types. The package is internal.
Programs use `spg` and `tasks`.
"""
