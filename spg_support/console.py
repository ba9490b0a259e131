"""What reaches the terminal. Only rank 0 speaks."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from spg_support.ranks import RANK


def progress(items: Iterable | None = None, label: str | None = None, **options: Any) -> tqdm:
    """A progress bar. In a log it is a plain line, twice a minute and at its end."""
    usual: dict[str, Any] = {"desc": label, "disable": RANK > 0}
    if not sys.stderr.isatty():
        usual["position"] = 0  # Any other takes escape codes, which only a terminal understands.
    if not sys.stderr.isatty() and "ipykernel" not in sys.modules:
        usual |= {"file": LogLines(), "mininterval": 30, "maxinterval": 30}
        if options.get("leave") is False:  # Such a bar is of interest only if it lasts.
            usual["delay"] = 30
    return tqdm(items, **(usual | options))


class LogLines:
    """A file for tqdm, which gives each drawing of a bar its own line, and ignores the wiping."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def say(text: str) -> None:
    """Print a line. A model may write characters that the terminal lacks, and those become ?."""
    if RANK > 0:
        return
    encoding = sys.stdout.encoding or "utf-8"
    with tqdm.external_write_mode():  # Take any bar off the screen meanwhile.
        print(text.encode(encoding, "replace").decode(encoding), flush=True)


def red(text: str) -> str:
    """Colour is only for a terminal, whose user may also turn it off with NO_COLOR."""
    if sys.stdout.isatty() and not os.getenv("NO_COLOR"):
        return f"\033[1;31m{text}\033[0m"
    return text


def excerpt(text: str, most: int = 400) -> str:
    """Model text made safe to print: one line, control characters spelt out, any excess cut."""
    line = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    if len(line) <= most:
        return line
    half = most // 2
    return f"{line[:half]} [...] {line[-half:]}"
