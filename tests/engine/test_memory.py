"""`--memory`: the budget for weights and caches."""

import subprocess
import sys

import pytest

import forerun
from forerun.backends.native import machine
from forerun.engine.budget import SLACK_TOKENS
from forerun.settings import Settings
from tests.native import open_model
from tests.tiny import letter_tokenizer, make_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its weights take 2 MB."""
    options = {"max_position_embeddings": 100_000, "intermediate_size": 1200}
    return make_checkpoint(tmp_path_factory.mktemp("wide"), **options)


@pytest.mark.parametrize(
    ("size", "count"),
    [("8GB", 8e9), ("8g", 8e9), ("1.5 GiB", 1.5 * 2**30), ("2000000", 2e6), (2_000_000, 2e6)],
)
def test_sizes(size, count):
    assert Settings(memory=size).memory_bytes == count


@pytest.mark.parametrize(
    "size", ["8", "1,5GB", "-1GB", "lots", "8 bananas", "", True, 0, "1.2.3GB"]
)
def test_what_is_no_size_is_refused(size):
    with pytest.raises(forerun.ForerunError, match="such as 8GB"):
        Settings(memory=size)


@pytest.mark.parametrize("drafts", [0, 1])
def test_caches_get_what_the_weights_leave_whatever_was_detected(folder, monkeypatch, drafts):
    info, models = open_model(folder).info, 1 + drafts
    monkeypatch.setattr(machine, "available_memory", lambda: 0)
    with forerun.load(folder, draft=[folder] * drafts, memory="9MB") as engine:
        tokens = (9e6 - models * info.weight_bytes) // (models * info.cache_bytes_per_token)
        assert engine._runtime.context == tokens - SLACK_TOKENS


def test_a_foreign_draft_takes_only_its_window_from_one_requests_context(folder, tmp_path):
    draft = make_checkpoint(tmp_path, tokenizer=letter_tokenizer(40))
    target, small = open_model(folder).info, open_model(draft).info
    left = 9e6 - target.weight_bytes - small.weight_bytes - 512 * small.cache_bytes_per_token
    with forerun.load(folder, draft=draft, memory="9MB") as engine:
        assert engine._runtime.context == left // target.cache_bytes_per_token - SLACK_TOKENS
        assert len(engine.generate([97] * 6000, max_tokens=4).token_ids) == 4


@pytest.mark.parametrize(
    "settings",
    [
        {"memory": "1MB"},
        {"memory": "3MB", "draft": "quantized", "draft_dtype": "f32"},
        {"memory": "3MB", "context": 9000},
        {"memory": "1MB", "backend": "torch"},
    ],
)
def test_what_does_not_fit_is_refused(folder, settings):
    with pytest.raises(forerun.ForerunError, match="--memory"):
        forerun.load(folder, **settings)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_under_ulimit_v_threads_and_cache_pages_take_no_more_than_they_use():
    script = """
import resource, threading, psutil
from forerun import _kernels
from forerun.backends.native import machine
resource.setrlimit(resource.RLIMIT_AS, (2**36, 2**36))
machine.spare_address_space()
before, barrier = psutil.Process().memory_info().vms, threading.Barrier(9)
threading.stack_size(2**20)
for _ in range(8):
    threading.Thread(target=lambda: (bytes(9999), barrier.wait())).start()
pages = [_kernels.allocate(2**20) for _ in range(50)]
print((psutil.Process().memory_info().vms - before) >> 20)
barrier.wait()
"""
    assert 50 <= int(subprocess.check_output([sys.executable, "-c", script])) < 70
