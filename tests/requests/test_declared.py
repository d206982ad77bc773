"""An option is declared once, and every way in follows from that."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

import forerun
from forerun.declared import declarations
from forerun.errors import ForerunError
from forerun.requests.options import Options
from forerun.settings import Settings

HELLO = [{"role": "user", "content": "Hello"}]
REQUESTS = {
    "v1/chat/completions": {"messages": HELLO, "max_tokens": 3},
    "v1/completions": {"prompt": "Hello", "max_tokens": 3},
    "v1/responses": {"input": "Hello", "max_output_tokens": 16},
    "v1/messages": {"messages": HELLO, "max_tokens": 3},
}


def insert(path, before, line):
    text = path.read_text(encoding="utf-8")
    assert text.count(before) == 1
    path.write_text(text.replace(before, f"{line}\n{before}"), encoding="utf-8")


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """Starts Python with a copy of the package that has one more sampling option."""
    root = tmp_path_factory.mktemp("extended")
    sampling = shutil.copytree(Path(forerun.__file__).parent, root / "forerun") / "sampling"
    declaration = '    only: int | None = option("Write no other token.", whole(1, 255), "ID")'
    insert(sampling / "params.py", "    seed: ", declaration)
    logic = "        biases = {params.only: 100} if params.only else biases"
    insert(sampling / "sampler.py", "        self._biased = ", logic)

    def start(*arguments):
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": str(root)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


def test_a_new_sampling_option_is_a_flag(extended, tiny_target):
    def generate(*flags):
        command = ("-m", "forerun", "generate", "--model", tiny_target, "--max-tokens", 3, "Hello")
        return extended(*command, *flags).communicate()[0]

    assert "QQQ" in generate("--only", ord("Q"))
    assert "only must be a whole number from 1 to 255" in generate("--only", 256)
    assert "Write no other token." in generate("--help")


def test_a_new_sampling_option_is_a_keyword(extended, tiny_target):
    code = "import forerun, sys; print(forerun.load(sys.argv[1]).generate('a', only=81).text)"
    assert "QQQ" in extended("-c", code, tiny_target).communicate()[0]


def test_a_new_sampling_option_is_a_field_of_every_api(extended, tiny_target):
    with extended("-m", "forerun", "serve", "--model", tiny_target, "--port", 0) as server:
        try:
            address = next(line for line in server.stdout if "page is at" in line).split()[-1]
            for path, body in REQUESTS.items():
                data = json.dumps(body | {"model": "any", "only": ord("Q")}).encode()
                url = f"{address.rstrip('/')}/{path}"
                with build_opener(ProxyHandler({})).open(url, data) as response:
                    assert b"QQQ" in response.read(), path
        finally:
            server.kill()


@pytest.mark.parametrize("kind", [Options, Settings])
def test_every_declared_bound_is_checked(kind):
    names = [field.name for field, declared in declarations(kind) if declared.bounds]
    assert len(names) >= 8
    for name in names:
        with pytest.raises(ForerunError, match=f"^{name} must be "):
            kind(**{name: object()})


def test_numpy_integers_become_plain_ones():
    values = Settings(context=np.int8(100)).context, Options(max_tokens=np.uint8(200)).max_tokens
    assert json.dumps(values) == "[100, 200]"
