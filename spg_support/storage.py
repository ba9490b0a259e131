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
        data = "".join(json.dumps(row) + "\n" for row in data).encode()

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name("draft.tmp")
    with open(draft, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
