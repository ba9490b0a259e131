"""Turn the failures that a user can mend into one line each, in place of a traceback."""

from __future__ import annotations

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from spg_support.errors import InputError
from spg_support.ranks import RANKS

if TYPE_CHECKING:
    from spg import Settings

CHECKPOINT_FILE = "checkpoint.safetensors"


@contextmanager
def reading(source: str) -> Iterator[None]:
    """Blame `source` for what goes wrong. The Hub, JSON and safetensors each fail in many ways."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = f"{source} cannot be loaded: {type(error).__name__}: {error}"
        raise InputError(reason.splitlines()[0]) from error


def check_for_nan(confidence: Tensor) -> None:
    if confidence.isnan().any():
        raise InputError(
            "the model's logits are not finite: its weights are damaged, or --lr was far too high"
        )


@contextmanager
def one_line_failures(s: Settings) -> Iterator[None]:
    """Exit with one line on bad input, a full disk, a lack of memory or Ctrl-C."""
    # A cluster's time limit sends SIGTERM, which should act as Ctrl-C does.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except InputError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # A full disk names no file, so we name the folder.
        sys.exit(f"error: {error}; any checkpoint in --out {s.out} is unharmed")
    except torch.OutOfMemoryError:
        sizes = f"--batch-tokens {s.batch_tokens} or --rollout-tokens {s.rollout_tokens}"
        sys.exit(f"error: out of memory; lower {sizes}")
    except KeyboardInterrupt:
        sys.exit(f"\nStopped. To go on: {resume_command(s)}")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def resume_command(s: Settings) -> str:
    command = list(sys.orig_argv)
    if RANKS > 1:  # torchrun has started us as `python -u script ...`
        command = ["torchrun", f"--nproc-per-node={RANKS}", *command[2:]]
    if not s.resume and Path(s.out, CHECKPOINT_FILE).exists():
        command += ["--out", s.out, "--resume"]
    return shlex.join(command)
