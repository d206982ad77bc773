"""The entry point of `forerun` and `python -m forerun`."""

import gc
import os
import signal
import sys


def main() -> None:
    # An import has nothing to clean up, and may turn KeyboardInterrupt into another error.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda number, _frame: os._exit(128 + number))
    gc.disable()  # modules stay for good, and searching them for garbage is an eighth of importing
    from forerun.cli import main as cli

    cli.import_command(sys.argv[1:])
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGINT, handler)
    cli.main()


if __name__ == "__main__":
    main()
