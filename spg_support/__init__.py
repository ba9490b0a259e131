"""What the command adds to spg.py. Imports run one way:

    run  ->  model
     |
     +--->  data  ->  grading

`run` and `model` may import spg.py, and tasks.py imports `data` and `grading`, which load no torch.
The files beside this one are shared by all. The package is internal: programs use spg and tasks.
"""

from spg_support import moved

globals().update(moved.old_modules())
