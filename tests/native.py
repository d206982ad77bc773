"""Small steps that the tests of the native back end share."""

from contextlib import contextmanager

import numpy as np

from forerun import _kernels
from forerun.backends.interface import chain
from forerun.backends.select import load_model
from forerun.checkpoint.source import open_checkpoint
from forerun.settings import Settings

DTYPES = ("f32", "bf16", "f16", "q8", "q5", "q4")


def open_model(folder, dtype="auto", threads=1, memory=None, **settings):
    return load_model(open_checkpoint(folder), Settings(threads=threads, **settings), dtype, memory)


def score(model, tokens, block=None):
    """The logits after every token, scored `block` tokens at a time."""
    cache, rows, block = model.new_cache(), [], block or len(tokens)
    for start in range(0, len(tokens), block):
        part = tokens[start : start + block]
        rows.append(model.forward([chain(cache, part, range(len(part)))]).logits)
        cache.commit(range(len(part)))
    return np.concatenate(rows)


def random_tokens(count, vocab_size=256, seed=0):
    return np.random.default_rng(seed).integers(vocab_size, size=count).tolist()


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


@contextmanager
def instruction_set(name):
    before = _kernels.instruction_set()
    _kernels.use_instruction_set(name)
    try:
        yield
    finally:
        _kernels.use_instruction_set(before)
