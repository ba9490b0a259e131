"""Faults that the user can mend, each told in one line."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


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


def ways_to_save_memory(s: Any) -> str:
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
def in_one_line(s: Any) -> Iterator[None]:
    """Exit with one line on bad input, a full disk, a lack of memory or Ctrl-C."""
    try:
        with sigterm_as_ctrl_c():
            yield
    except ValueError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # A full disk names no file, so we name the folder.
        sys.exit(f"error: {error}; any checkpoint in --out {s.out} is unharmed")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(f"error: out of memory; {ways_to_save_memory(s)}")
    except KeyboardInterrupt as stop:  # A run with a checkpoint has said how to go on.
        sys.exit(f"\nStopped. {stop}".rstrip())
