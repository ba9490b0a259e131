"""Fetching a published file once, and making sure that it is the file we mean."""

import hashlib
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

from spg_support.console import say
from spg_support.errors import InputError


def download(url: str, sha256: str, flag: str) -> Path:
    """The file's path in the user's cache. If it cannot be had, the error points to `flag`."""
    path = cache_folder() / f"{sha256[:12]}-{Path(url).name}"
    if os.path.exists(path) and has_checksum(path.read_bytes(), sha256):
        return path

    try:
        # torch.hub's download has no time limit, and would hang on a node that is cut off.
        say(f"Downloading {url}")
        with urlopen(url, timeout=30) as reply:
            data = reply.read()
        if not has_checksum(data, sha256):
            raise OSError("wrong checksum: the file is cut short or altered")
        write_whole(path, data)
    except Exception as error:
        message = f"could not download {url} ({error}); pass a local copy with {flag} FILE"
        raise InputError(message) from error
    return path


def cache_folder() -> Path:
    """Our folder in the place where this system keeps caches."""
    if sys.platform == "darwin":
        usual = "~/Library/Caches"
    elif sys.platform == "win32":
        usual = os.getenv("LOCALAPPDATA") or "~/.cache"
    else:
        usual = "~/.cache"
    caches = os.getenv("XDG_CACHE_HOME") or usual
    return Path(caches, "spg").expanduser()


def has_checksum(data: bytes, sha256: str) -> bool:
    return hashlib.sha256(data).hexdigest() == sha256


def write_whole(path: Path, data: bytes) -> None:
    """Write a draft and rename it, so that nobody ever sees half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)

    # Each process has its own folder for the draft, since all ranks download at once.
    with TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, "part")
        draft.write_bytes(data)
        draft.replace(path)
