"""What reaches the terminal. Only rank 0 speaks."""

import os
import sys
from functools import partial

from tqdm import tqdm

from spg_support.ranks import RANK

# A log file keeps every redrawing of a bar, so there it is redrawn only twice a minute.
REDRAW_SECONDS = 0.1 if os.isatty(2) else 30
progress = partial(tqdm, disable=RANK > 0, mininterval=REDRAW_SECONDS, maxinterval=30)


def say(text: str) -> None:
    """Print a line. A model may write characters that the terminal lacks, and those become ?."""
    if RANK == 0:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
