import subprocess
import sys

import pytest

PROGRAM = """
import gc, sys, threading, time
import forerun

dropped, freeing = threading.Event(), threading.Event()

class SlowToFree:
    def propose(self, token_ids, max_tokens):
        return []

    def __del__(self):
        freeing.set()
        time.sleep(0.3)
        print("freed by", threading.current_thread().name)

engine = forerun.load(sys.argv[1], draft=SlowToFree(), threads=1)
engine._runtime._scheduler.evict_prefixes = dropped.wait
del engine
gc.collect()
dropped.set()
freeing.wait(20)
"""


@pytest.mark.slow
def test_the_exit_waits_while_a_dropped_engines_thread_frees_its_models(tiny_target):
    """Cut off in native code, that thread would abort the process."""
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, tiny_target]) == (
        b"freed by forerun\n"
    )
