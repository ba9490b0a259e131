"""This process's place among those that torchrun started. spg.py, to stand alone, has its own."""

import os

RANK = int(os.getenv("RANK", "0"))
RANKS = int(os.getenv("WORLD_SIZE", "1"))
LOCAL_RANK = int(os.getenv("LOCAL_RANK", "0"))  # which of this machine's GPUs is ours
