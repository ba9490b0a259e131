"""What the command adds to spg.py and tasks.py. It imports neither: it is handed what it needs.

The package is internal. Programs use `spg` and `tasks`.
"""
