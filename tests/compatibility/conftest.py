"""What was released keeps working. These tests use only public names, and pass on that release.

Add to them after each release. Never change what they ask of an earlier one.
"""

import io
import runpy
import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_a_copy_of_the_stored_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "0.1.0", tmp_path / "files"))


@pytest.fixture
def command(capsys, monkeypatch):
    """`python -m forerun`, in this process. It must succeed."""

    def command(line, stdin=""):
        monkeypatch.setattr(sys, "argv", ["forerun", *line.split()])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("forerun", run_name="__main__")
        printed = capsys.readouterr()
        assert stop.value.code == 0, printed.err
        return printed

    return command
