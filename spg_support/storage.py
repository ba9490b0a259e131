"""Writing files so that a crash leaves the old one or the new one, and never half of either."""

import json
import os
from pathlib import Path

from spg_support.ranks import RANK


def write(path: Path, data: bytes | list[dict]) -> None:
    """Write bytes, or rows as JSON lines. Only rank 0 writes."""
    if RANK > 0:
        return
    if not isinstance(data, bytes):
        data = json_lines(data)

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name("draft.tmp")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # After a failure it may be gigabytes, on a full disk.


def json_lines(rows: list[dict]) -> bytes:
    """A user's problem may hold a value that JSON has no form for. That is written as it prints."""
    return "".join(json.dumps(row, default=str) + "\n" for row in rows).encode()
