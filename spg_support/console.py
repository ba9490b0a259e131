"""What reaches the terminal. Only rank 0 speaks."""

import os
import sys
from dataclasses import Field

from tqdm import tqdm

from spg_support.moved import forwarder

__getattr__ = forwarder("console")


def say(text: str) -> None:
    """Print a line. A model may write characters that the terminal lacks, and those become ?."""
    if os.getenv("RANK", "0") != "0":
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


def dashed(setting: Field) -> str:
    return as_flag(setting.name)


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
