"""The entry point of `forerun` and `python -m forerun`."""

import gc
import os
import signal
import sys
from importlib import import_module
from io import TextIOWrapper


def main() -> None:
    # An import has nothing to clean up, and may turn KeyboardInterrupt into another error.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda number, _frame: os._exit(128 + number))
    gc.disable()  # modules stay for good, and searching them for garbage is an eighth of importing
    from forerun.cli import console
    from forerun.cli.main import COMMANDS, run

    args = sys.argv[1:]
    if args and args[0] in COMMANDS:
        import_module(f"forerun.cli.{args[0]}")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, handler)

    if isinstance(sys.stdout, TextIOWrapper):  # spell out what its encoding lacks, and do not fail
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run(args)
    try:
        console.flush()
    except OSError:
        # Already reported. Python would try the same write again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


if __name__ == "__main__":
    main()
