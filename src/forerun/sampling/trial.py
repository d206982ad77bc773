"""Compiles a grammar once in a child process, to see whether this process can afford to.

llguidance's own limits miss some work: an `allOf` of thirty short patterns takes gigabytes, and a
failed allocation aborts the process. Even a tiny schema can overflow its stack. Only a process can
be stopped part way through, or crash without harm.

The child runs this file as a script. It imports nothing of Forerun, and so starts quickly.
"""

import os
import resource
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from tempfile import TemporaryFile
from time import monotonic

MAX_CPU_S = 2
MAX_MIB = 256
MAX_WALL_S = 20  # on a machine too busy to give the child its CPU time
POLL_S = 0.02
_PYTHON_ERROR = 1  # the exit status of an uncaught exception; a limit ends the child by a signal


def compiles_within_limits(source: str, check_cancelled: Callable[[], None]) -> bool:
    """Raises `OSError` if the child cannot run."""
    import psutil

    deadline = monotonic() + MAX_WALL_S
    with TemporaryFile() as file:  # writing to a pipe would wait for the child to read
        file.write(source.encode())
        file.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
            start_new_session=True,  # or Ctrl-C at a draining server would look like a limit
        )
    with child:
        try:
            while monotonic() < deadline:
                check_cancelled()
                with suppress(subprocess.TimeoutExpired):
                    _, errors = child.communicate(timeout=POLL_S)
                    if child.returncode == _PYTHON_ERROR and b"MemoryError" not in errors:
                        raise OSError(errors.decode(errors="replace").strip().rpartition("\n")[2])
                    return child.returncode == 0
                with suppress(psutil.Error):  # macOS does not enforce the child's own limit
                    if psutil.Process(child.pid).memory_info().rss > MAX_MIB << 20:
                        break
            return False
        finally:
            child.kill()


def _compile() -> None:
    from llguidance import LLMatcher, LLTokenizer

    limits = {
        resource.RLIMIT_CPU: MAX_CPU_S,
        resource.RLIMIT_DATA: MAX_MIB << 20,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # a lower limit was inherited, or the system lacks this one
            resource.setrlimit(kind, (limit, limit))
    LLMatcher(LLTokenizer("byte"), sys.stdin.buffer.read().decode(), log_level=0).compute_bitmask()


if __name__ == "__main__":
    _compile()
