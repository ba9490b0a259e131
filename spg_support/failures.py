"""Turn the failures that a user can mend into one line each, in place of a traceback."""

from __future__ import annotations

import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spg_support.errors import InputError, RewardError
from spg_support.ranks import IS_ONE_NODE, RANKS

if TYPE_CHECKING:
    from spg import Settings

CHECKPOINT_FILE = "checkpoint.safetensors"

# Whether the run was started by a command, and not by a program's call to `fit`.
IS_COMMAND = ContextVar("IS_COMMAND", default=False)


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Blame `source` for what goes wrong. The Hub, JSON and safetensors each fail in many ways."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        reason = f"{source} cannot be loaded: {type(error).__name__}: {error}"
        raise InputError(reason.splitlines()[0]) from error


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError, which only its allocator's name gives away."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)


def check_for_nan(confidence: Tensor) -> None:
    if confidence.isnan().any():
        raise InputError(
            "the model's logits are not finite: its weights are damaged, or --lr was far too high"
        )


@contextmanager
def one_line_failures(s: Settings) -> Iterator[None]:
    """Exit with one line on bad input, a full disk, a lack of memory or Ctrl-C."""
    was_command = IS_COMMAND.set(True)
    try:
        with sigterm_as_ctrl_c():
            yield
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # A full disk names no file, so we name the folder.
        sys.exit(f"error: {error}; any checkpoint in --out {s.out} is unharmed")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        sys.exit(f"error: out of memory; {ways_to_save_memory(s)}")
    except KeyboardInterrupt:
        sys.exit(f"\nStopped. To go on: {resume_command(s)}")
    finally:
        IS_COMMAND.reset(was_command)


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
def ordinary_exceptions() -> Iterator[None]:
    """In a program, a bug in a reward should come up as itself, with its own traceback."""
    try:
        yield
    except RewardError as error:
        raise error.__cause__ or error from None


def ways_to_save_memory(s: Settings) -> str:
    batch_tokens = s.batch_tokens or type(s).batch_tokens
    rollout_tokens = s.rollout_tokens or type(s).rollout_tokens
    advice = f"lower --batch-tokens {batch_tokens} or --rollout-tokens {rollout_tokens}"
    return advice if s.recompute or s.tiny else f"{advice}, or add --recompute"


def resume_command(s: Settings) -> str:
    flags = []
    if not (s.resume or s.check or s.ask) and Path(s.out, CHECKPOINT_FILE).exists():
        flags = ["--out", s.out, "--resume"]

    # torchrun starts us as `python -u script ...`, and does not tell us all of its own flags.
    if not IS_ONE_NODE:
        return f"on each node, the same command again {shlex.join(flags)}"
    if RANKS > 1:
        return shlex.join(["torchrun", f"--nproc-per-node={RANKS}", *sys.orig_argv[2:], *flags])
    return shlex.join([*sys.orig_argv, *flags])


def program() -> list[str]:
    """The words of the command that come before its flags, such as `python spg.py`."""
    flag_count = len(sys.argv) - 1
    return sys.orig_argv[: len(sys.orig_argv) - flag_count]
