"""Run one Python program and its tests under limits. Linux only.

This contains accidents. It is no security boundary: the program has your files and your network.
Use a container. Nothing runs unless the user has set SPG_ALLOW_CODE_EXECUTION=1.

    the caller  ->  a keeper (this file, as a script)  ->  the program

The program has its own process group and folder. The keeper runs no model text. When the program
ends, its time is up, or the caller stops or dies, the keeper kills whatever is left and removes
the folder.
"""

import ctypes
import json
import mmap
import os
import random
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType

ALLOW = "SPG_ALLOW_CODE_EXECUTION"

SECONDS = 20  # of CPU time, so that a verdict does not depend on how busy the machine is
PATIENCE = 4  # A program that sleeps or blocks gets this many times as long, by the clock.
MEMORY = 1 << 30  # bytes of address space
FILE_SIZE = 1 << 20  # bytes in any one file. The output goes to a file, so this is its limit too.

POLL_SECONDS = 0.005
PR_SET_CHILD_SUBREAPER = 36  # from <linux/prctl.h>
STDIN, STDOUT, STDERR = 0, 1, 2


# ---- The caller ----


def is_allowed() -> bool:
    return os.getenv(ALLOW) == "1"


def run(program: Sequence[str], tests: Sequence[str], seconds: int = SECONDS) -> list[bool]:
    """Run a program's pieces in order, then each test in their namespace. Says which passed."""
    if not is_allowed():
        consent = f"add --allow-code-execution, or set {ALLOW}=1"
        raise ValueError(f"this runs code that the model writes: use a container, and {consent}")
    if sys.platform != "linux":
        raise ValueError("running programs under limits needs Linux: use a container or WSL")

    # The job is the arguments of `keep`.
    job = {
        "program": program,
        "tests": tests,
        "seconds": seconds,
        "scratch": tempfile.gettempdir(),
    }

    # Send it, and keep the pipe open until the report is in: closing it tells the keeper to stop.
    with start_keeper() as keeper:
        assert keeper.stdin and keeper.stdout
        try:
            print(json.dumps(job), file=keeper.stdin, flush=True)
            report = keeper.stdout.read()
        finally:  # also on Ctrl-C
            keeper.stdin.close()
            keeper.wait()

    # Scoring either of these as a wrong answer would hide a broken machine behind a reward of 0.
    if keeper.returncode:
        raise OSError(f"the sandbox's keeper failed with status {keeper.returncode}")
    *has_passed, was_confined = json.loads(report)
    if not was_confined:
        raise ValueError("a program's limits cannot be set: is a `ulimit` below sandbox.py's?")
    return has_passed


def start_keeper() -> subprocess.Popen[str]:
    # These only start the interpreter. The program's own environment is empty.
    environment = {
        "PYTHONHASHSEED": "0",  # a fixed order for sets
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
    }
    return subprocess.Popen(
        [sys.executable, "-sB", "-Xutf8", __file__],  # no user packages, and no .pyc files
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
        start_new_session=True,  # out of Ctrl-C's reach, so that it lives to clean up
    )


# ---- The keeper ----


def keep(program: list[str], tests: list[str], seconds: int, scratch: str) -> list[bool]:
    """Start the program, wait, and clean up. Says which tests passed, then if it was confined."""
    # A cluster sends SIGTERM to every process. We outlast it: the caller's end is our cue.
    signal.signal(signal.SIGTERM, lambda *_: None)

    # Have the program's orphans become our children, so that we can find them.
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    # Passes are marked in memory that we share with the child, so that no output, file or exit
    # status can claim one. One more byte marks that the limits were set.
    passed = mmap.mmap(-1, len(tests) + 1)

    with tempfile.TemporaryDirectory(prefix="spg-program-", dir=scratch) as folder:
        pid = os.fork()
        if pid == 0:  # This is the child, which must never get past this block.
            try:
                confine(folder, seconds)
                passed[-1] = 1
                execute(program, tests, passed)
            finally:
                os._exit(0)

        wait_for(pid, PATIENCE * seconds)
        kill_descendants(pid)

    return [mark == 1 for mark in passed[:]]


def wait_for(pid: int, seconds: int) -> None:
    """Return when the program has ended, the time is up, or the caller has gone."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        # Look without reaping, so that no other process can take the id before we kill its group.
        has_ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if has_ended:
            return

        # The caller sends nothing more, so the pipe is readable only once it is closed.
        readable, _, _ = select.select([sys.stdin], [], [], POLL_SECONDS)
        if readable:
            return


def kill_descendants(group: int) -> None:
    """Kill the program's process group, then any process that left it, until we have no child."""
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)

    # `waitpid` ends the loop, by raising this error when no child is left.
    with suppress(ChildProcessError):
        while True:
            reaped, _ = os.waitpid(-1, os.WNOHANG)
            if not reaped:
                kill_children()
                time.sleep(POLL_SECONDS)


def kill_children() -> None:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    for pid in pids:
        with suppress(OSError):  # A process may end at any moment.
            if is_our_child(pid):
                os.kill(pid, signal.SIGKILL)


def is_our_child(pid: int) -> bool:
    # The file reads "pid (name) state parent ...", and the name may hold any character.
    with open(f"/proc/{pid}/stat", "rb") as stat:
        after_name = stat.read().rpartition(b")")[2].split()
    return len(after_name) > 1 and int(after_name[1]) == os.getpid()


# ---- The program's process ----


def confine(folder: str, seconds: int) -> None:
    import resource  # Windows has none, and should get as far as the message in `run`.

    # Give the program a process group and a folder of its own, and no environment.
    os.setpgid(0, 0)
    os.chdir(folder)
    tempfile.tempdir = folder
    sys.path[0] = folder
    os.environ.clear()
    random.seed(0)  # Some tests draw their inputs.

    # It has no input, and its output goes to a file.
    no_input = os.open(os.devnull, os.O_RDONLY)
    output = os.open(".output", os.O_WRONLY | os.O_CREAT)
    os.dup2(no_input, STDIN)
    os.dup2(output, STDOUT)
    os.dup2(output, STDERR)

    # Let these signals kill it. Python would turn a write past the limit into a mere exception.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

    # Each limit is both the soft and the hard one, so the program cannot raise it.
    limits = {
        resource.RLIMIT_CPU: seconds,
        resource.RLIMIT_AS: MEMORY,
        resource.RLIMIT_FSIZE: FILE_SIZE,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))


def execute(program: list[str], tests: list[str], passed: mmap.mmap) -> None:
    """Mark each test that runs to its end. An exit or a kill leaves the remaining ones unmarked."""
    # Run it as a module, so that a demonstration under `if __name__ == "__main__"` is skipped.
    module = ModuleType("program")
    sys.modules["program"] = module

    run_code = exec  # The program may replace builtins.
    for piece in program:
        run_code(piece, module.__dict__)

    for i, test in enumerate(tests):
        try:
            run_code(test, module.__dict__)
        except Exception:
            continue
        passed[i] = 1


if __name__ == "__main__":
    # Either error means that the caller has gone.
    with suppress(BrokenPipeError, json.JSONDecodeError):
        job = json.loads(sys.stdin.readline())
        report = json.dumps(keep(**job))
        os.write(STDOUT, report.encode())
