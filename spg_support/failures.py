"""Faults that the user can mend, each told in one line."""

from __future__ import annotations

import signal
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from traceback import FrameSummary, extract_tb
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spg import Settings

ROOT = Path(__file__).resolve().parent.parent
SUPPORT = [ROOT / "spg_support"]
SCRIPT = [ROOT / "spg.py"]
OURS = [*SUPPORT, *SCRIPT, ROOT / "tasks.py", ROOT / "examples", ROOT / "experiments"]
LIBRARIES = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


def is_out_of_memory(error: Exception) -> bool:
    """torch raises a RuntimeError, which only its words give away."""
    has_the_words = "out of memory" in str(error) or "DefaultCPUAllocator" in str(error)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and has_the_words)


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Blame `source` for what goes wrong. The Hub, JSON and safetensors each fail in many ways."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        on_one_line = " ".join(cause.split())
        raise ValueError(f"{source} cannot be loaded: {on_one_line:.400}") from error


def lies_in(frame: FrameSummary, places: Sequence[str | Path]) -> bool:
    file = Path(frame.filename).resolve()
    return any(file.is_relative_to(Path(place).resolve()) for place in places)


def last_caller(error: BaseException) -> FrameSummary:
    """A library only objects to what it was given, so the line that called it tells more."""
    frames = extract_tb(error.__traceback__)
    callers = [frame for frame in frames if lies_in(frame, OURS) or not lies_in(frame, LIBRARIES)]
    return (callers or frames)[-1]


def with_its_place(error: Exception) -> str:
    """Our deliberate refusals speak for themselves. Any other may be a slip, so we say where."""
    culprit = last_caller(error)

    # We may be passing a slip on, as when we report a reward that failed. But if our reading of a
    # file fails, or a library objects to the model's files, it is the input that is at fault.
    cause = error.__cause__
    if cause and cause.__traceback__:
        caller = last_caller(cause)
        is_from_a_library = caller != extract_tb(cause.__traceback__)[-1]
        is_bad_input = lies_in(caller, SUPPORT) or (lies_in(caller, SCRIPT) and is_from_a_library)
        culprit = culprit if is_bad_input else caller

    if lies_in(culprit, OURS) and str(culprit.line).startswith("raise "):
        return str(error)
    on_one_line = " ".join(str(error).split())
    return f"{on_one_line} ({culprit.filename}, line {culprit.lineno})"


def ways_to_save_memory(s: Settings) -> str:
    advice = f"lower --batch-tokens {s.batch_tokens} or --rollout-tokens {s.rollout_tokens}"
    return advice if s.recompute or s.tiny else f"{advice}, or add --recompute"


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """A cluster's time limit sends SIGTERM. Only the main thread may handle signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def naming(s: Settings) -> Iterator[None]:
    """A run finds its folder and its batch sizes as it goes. An error takes the latest along."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("spg_settings", s)
        raise


@contextmanager
def in_one_line(s: Settings) -> Iterator[None]:
    """Exit with one line on bad input, a full disk, a lack of memory or Ctrl-C."""
    try:
        with sigterm_as_ctrl_c():
            yield
    except ValueError as error:
        sys.exit(f"error: {with_its_place(error)}")
    except Exception as error:
        s = getattr(error, "spg_settings", s)
        if isinstance(error, OSError) and lies_in(last_caller(error), SUPPORT):
            # A full disk names no file, so we name the folder.
            sys.exit(f"error: {error}; any checkpoint in --out {s.out} is unharmed")
        if isinstance(error, OSError):
            sys.exit(f"error: {with_its_place(error)}")
        if not is_out_of_memory(error):
            raise
        sys.exit(f"error: out of memory; {ways_to_save_memory(s)}")
    except KeyboardInterrupt as stop:  # A run with a checkpoint has said how to go on.
        sys.exit(f"\nStopped. {stop}".rstrip())
