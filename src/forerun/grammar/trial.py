"""Work on a user's schema that runs in a child process, since it could harm this one.

llguidance's own limits miss some work: an `allOf` of thirty short patterns takes gigabytes, and a
failed allocation aborts the process. Even a tiny schema can overflow its stack, and checking a
reply against one can take exponential time. Only a process can be stopped part way through, or
crash without harm.

The child runs this file as a script. It imports nothing of Forerun, and so starts quickly.
"""

import json
import os
import resource
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from tempfile import TemporaryFile
from time import monotonic
from typing import Any, NoReturn

MAX_CPU_S = 2
MAX_MIB = 256
MAX_WALL_S = 20  # on a machine too busy to give the child its CPU time
MAX_CHILDREN = 4  # at once. Other work waits for one of them to end
_POLL_S = 0.02
_PYTHON_ERROR = 1  # the exit status of an uncaught exception; a limit ends the child by a signal

# These serve the whole process, since a child's work does not depend on the model.
_places = threading.Semaphore(MAX_CHILDREN)
_passed: deque[bytes] = deque(maxlen=1024)  # hashes of the latest grammars that compiled


def compiles_within_limits(source: str, check_cancelled: Callable[[], None]) -> bool:
    """Raises `OSError` if the child cannot run, as does the next."""
    if (key := sha256(source.encode()).digest()) not in _passed:
        if _run("compile", source, check_cancelled) is None:
            return False
        _passed.append(key)
    return True


def misfit(schema: dict[str, Any], text: str, check_cancelled: Callable[[], None]) -> str | None:
    """Why the text is not JSON that fits the schema, if it is not."""
    if (problem := _run("validate", json.dumps([schema, text]), check_cancelled)) is None:
        return f"checking it takes over {MAX_CPU_S} s or {MAX_MIB} MiB"
    return problem or None


def _run(task: str, source: str, check_cancelled: Callable[[], None]) -> str | None:
    """What the child prints; None if it meets a limit."""
    while not _places.acquire(timeout=_POLL_S):
        check_cancelled()
    try:
        return _run_child(task, source, check_cancelled)
    finally:
        _places.release()


def _run_child(task: str, source: str, check_cancelled: Callable[[], None]) -> str | None:
    import psutil

    deadline = monotonic() + MAX_WALL_S
    with TemporaryFile() as file:  # writing to a pipe would wait for the child to read
        file.write(source.encode())
        file.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", __file__, task],
            stdin=file,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
            start_new_session=True,  # or Ctrl-C at a draining server would look like a limit
        )
    with child:
        try:
            while monotonic() < deadline:
                check_cancelled()
                with suppress(subprocess.TimeoutExpired):
                    output, errors = child.communicate(timeout=_POLL_S)
                    if child.returncode == _PYTHON_ERROR and b"MemoryError" not in errors:
                        raise OSError(errors.decode(errors="replace").strip().rpartition("\n")[2])
                    return None if child.returncode else output.decode()
                with suppress(psutil.Error):  # macOS does not enforce the child's own limit
                    if psutil.Process(child.pid).memory_info().rss > MAX_MIB << 20:
                        break
            return None
        finally:
            child.kill()


def _limited_input() -> str:
    limits = {
        resource.RLIMIT_CPU: MAX_CPU_S,
        resource.RLIMIT_DATA: MAX_MIB << 20,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with suppress(ValueError):  # a lower limit was inherited, or the system lacks this one
            resource.setrlimit(kind, (limit, limit))
    return sys.stdin.buffer.read().decode()


def _compile() -> None:
    from llguidance import LLMatcher, LLTokenizer

    LLMatcher(LLTokenizer("byte"), _limited_input(), log_level=0).compute_bitmask()


def _validate() -> None:
    import jsonschema_rs

    def fetch(uri: str) -> NoReturn:  # the library's own would read files and the network
        raise ValueError("a schema may link only to its own parts")

    schema, text = json.loads(_limited_input())
    try:
        validator = jsonschema_rs.validator_for(schema, validate_formats=True, retriever=fetch)
        validator.validate(json.loads(text))
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        problem = str(error).partition("\n")[0]
        short = problem if len(problem) < 250 else f"{problem[:100]} ... {problem[-140:]}"
        sys.stdout.buffer.write(short.encode(errors="replace"))


if __name__ == "__main__":
    {"compile": _compile, "validate": _validate}[sys.argv[1]]()
