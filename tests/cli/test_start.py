import subprocess
import sys

import pytest

import forerun

# Runs the command, and presses Ctrl-C as a certain module is about to be imported.
INTERRUPTING = """
import runpy, signal, sys

class Finder:
    def find_spec(self, name, path, target=None):
        if name == {module!r}:
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.{handler})
sys.meta_path.insert(0, Finder())
sys.argv = ["forerun", "generate", "--help"]
runpy.run_module("forerun", run_name="__main__")
"""


def start(module, handler):
    script = INTERRUPTING.format(module=module, handler=handler)
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.parametrize("module", ["typer", "numpy._core._multiarray_umath", "forerun._kernels"])
def test_ctrl_c_during_the_imports_ends_it_quietly(module):
    done = start(module, "default_int_handler")
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "")


@pytest.mark.slow
def test_a_background_job_still_ignores_ctrl_c():
    assert start("typer", "SIG_IGN").stdout.startswith("Usage:")


def test_the_public_names_are_listed_and_no_others_are_invented():
    assert set(forerun.__all__) <= set(dir(forerun))
    assert len({getattr(forerun, name) for name in forerun.__all__}) == len(forerun.__all__)
    assert not hasattr(forerun, "Runtime")
