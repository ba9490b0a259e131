"""The plumbing under spg.py and tasks.py: what any training script needs, with a file for each job.

Nothing here imports either script when it runs. Under `python spg.py` that would load it twice.
"""
