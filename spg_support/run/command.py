"""Being a command: failing in one line, and printing commands that the user can paste."""

import json
import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from spg import RANKS, Settings
from spg_support.console import as_flag
from spg_support.errors import InputError, RewardError, is_out_of_memory
from spg_support.run.checkpoint import CHECKPOINT_FILE
from spg_support.task import Splits, Task

IS_ONE_NODE = int(os.getenv("LOCAL_WORLD_SIZE", RANKS)) == RANKS

# Whether the run was started by a command, and not by a program's call to `fit`.
IS_COMMAND = ContextVar("IS_COMMAND", default=False)

# Whether the program takes its settings from its flags. One that does not would ignore ours.
READS_FLAGS = ContextVar("READS_FLAGS", default=False)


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

    if flags and not READS_FLAGS.get():
        return f"run the program again, with the settings out={s.out!r} and resume=True"
    return this_command(*flags)


def this_command(*flags: str) -> str:
    """The command that started this program, with some more flags."""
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


def question_for(task: Task, s: Settings, data: Splits) -> dict[str, Any]:
    """The settings that ask a question of the model with which a run has ended."""
    example = task.asking.example if task.asking else json.dumps(data.test[0], default=str)
    if not s.eval_only:
        return {"from_run": s.out, "ask": example}

    # A test keeps no weights, so we repeat how it came by them.
    names = ("from_run", "last", "first", "tiny", "model", "adapter", "keep_template", "eval_data")
    source = {name: getattr(s, name) for name in names if getattr(s, name)}
    return {"task": task.name, **source, "ask": example}


def as_command(settings: dict[str, Any]) -> str:
    words = program()
    for name, value in settings.items():
        words.append(as_flag(name))
        if value is not True:
            words.append(str(value))
    return shlex.join(words)


def as_call(task: str, settings: dict[str, Any], has_model: bool) -> str:
    arguments = [task]
    given_already = {"task"}
    if has_model:
        arguments += ["model", "tokenizer"]
        given_already.add("model")

    for name, value in settings.items():
        if name not in given_already:
            arguments.append(f"{name}={value!r}")
    return f"spg.fit({', '.join(arguments)})"
