"""Run one Python program and its tests under limits. Linux only.

This contains accidents. It is no security boundary: the program has your files and your network. Use a container.

    the caller  ->  a keeper (this file, as a script)  ->  the program, in its own process group and folder

The keeper runs no model text. When the program ends, its time is up, or the caller stops or dies, the keeper kills
whatever is left and removes the folder.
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

SECONDS = 20  # of CPU time, so that a verdict does not depend on how busy the machine is
PATIENCE = 4  # A program that sleeps or blocks is stopped after this many times as long, by the clock.
MEMORY = 1 << 30  # bytes of address space
FILE_SIZE = 1 << 20  # bytes in any one file. The output goes to a file, so this is its limit too.


def run(program: Sequence[str], tests: Sequence[str], seconds: int = SECONDS) -> list[bool]:
    """Run the pieces of a program in order, then each test in the same namespace. Returns which tests passed."""
    if sys.platform != "linux":
        raise OSError("running programs under limits needs Linux: use a container or WSL")
    job = json.dumps([program, tests, seconds, tempfile.gettempdir()])
    # These only start the interpreter, with a fixed order for sets. The program's environment is empty.
    env = {"PYTHONHASHSEED": "0", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    command, pipe = [sys.executable, "-sB", "-Xutf8", __file__], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True, start_new_session=True) as keeper:
        assert keeper.stdin and keeper.stdout
        try:
            print(job, file=keeper.stdin, flush=True)
            report = keeper.stdout.read()
        finally:  # also on Ctrl-C
            keeper.stdin.close()
            keeper.wait()
    if keeper.returncode:  # Scoring this as a wrong answer would hide a broken machine behind a reward of 0.
        raise OSError(f"the sandbox's keeper failed with status {keeper.returncode}")
    return json.loads(report)


def keep(program: list[str], tests: list[str], seconds: int, scratch: str) -> list[bool]:
    """The keeper: start the program, wait, and clean up."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # A cluster sends it to every process. The caller's end is our cue.
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER: the program's orphans become our children.
    # Passes are marked in memory that we share with the child, so no output, file or exit status can claim one.
    passed = mmap.mmap(-1, len(tests) + 1)
    with tempfile.TemporaryDirectory(prefix="spg-program-", dir=scratch) as folder:
        if (pid := os.fork()) == 0:
            try:
                confine(folder, seconds)
                execute(program, tests, passed)
            finally:
                os._exit(0)
        deadline = time.monotonic() + PATIENCE * seconds
        while time.monotonic() < deadline and not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if select.select([sys.stdin], [], [], 0.005)[0]:  # The caller has closed the pipe, or died.
                break
        kill_descendants(pid)
    return [mark == 1 for mark in passed[: len(tests)]]


def confine(folder: str, seconds: int) -> None:
    import resource  # Windows has none, and should get as far as the message in `run`.

    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.clear()
    tempfile.tempdir = sys.path[0] = folder
    random.seed(0)  # Some tests draw their inputs.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(".output", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    for number in (signal.SIGTERM, signal.SIGXFSZ):  # Python would turn a write past the limit into a mere exception.
        signal.signal(number, signal.SIG_DFL)
    for name, limit in {"CPU": seconds, "AS": MEMORY, "FSIZE": FILE_SIZE, "CORE": 0}.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))


def execute(program: list[str], tests: list[str], passed: mmap.mmap) -> None:
    """Mark each test that runs to its end. An exit or a kill leaves the remaining ones unmarked."""
    # As a module, so that a demonstration under `if __name__ == "__main__"` does not run.
    module = sys.modules["program"] = ModuleType("program")
    run_code = exec  # The program may replace builtins.
    for piece in program:
        run_code(piece, module.__dict__)
    for i, test in enumerate(tests):
        try:
            run_code(test, module.__dict__)
        except Exception:
            continue
        passed[i] = 1


def kill_descendants(group: int) -> None:
    """Kill the program's process group, then any process that has left it, until we have no child."""
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            for pid in filter(str.isdigit, os.listdir("/proc")):
                with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:  # pid (name) state parent ...
                    if stat.read().rpartition(b")")[2].split()[1:2] == [b"%d" % os.getpid()]:
                        os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.005)


if __name__ == "__main__":
    with suppress(BrokenPipeError, json.JSONDecodeError):  # Either means that the caller has gone.
        os.write(1, json.dumps(keep(*json.loads(sys.stdin.readline()))).encode())
