"""Drafters and models with known behaviour, for tests of the engine."""

import random
from collections import Counter
from time import perf_counter

from forerun.drafters.model import ModelDrafter
from forerun.engine.results import BONUS, CORRECTED
from forerun.requests.options import Options
from forerun.runtime import Runtime
from forerun.settings import Settings
from forerun.tokenizer.codec import Codec


class Oracle:
    """A plug-in that knows the reply, and gets each token wrong with the chance `errors`."""

    def __init__(self, reply, errors=0.0):
        self._tokens = reply.prompt_token_ids + reply.token_ids
        self._errors, self._random = errors, random.Random(0)

    def propose(self, token_ids, max_tokens):
        truth = self._tokens[len(token_ids) :][:max_tokens]
        return [(token + (self._random.random() < self._errors)) % 256 for token in truth]


def finish(engine, prompt, **options):
    """The ending, which also tells where the tokens came from."""
    runtime = getattr(engine, "_runtime", engine)
    return runtime.finish(runtime.prepare(prompt, Options(**options)))


def assert_all_origins(*events):
    """An equality with plain decoding proves nothing unless all of these occurred."""
    origins = sum((event.tally.origins for event in events), Counter())
    assert sum(event.reply.stats.accepted for event in events) > 0
    assert origins[CORRECTED] > 0
    assert origins[BONUS] > 0


def outcome(reply):
    return reply.text, reply.token_ids, reply.finish_reason, reply.logprobs


class Clock:
    """Stands in for the engine's clock. Only what a test charges for moves it."""

    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def charge(self, monkeypatch, owner, method, seconds):
        """Make each call of a method take this long."""
        work = getattr(owner, method)

        def charged(*arguments, **options):
            self.now += seconds
            return work(*arguments, **options)

        monkeypatch.setattr(owner, method, charged)


class Wrapped:
    """A model whose passes go through `forward(model, segments, **options)`."""

    def __init__(self, model, forward):
        self._model = model
        self.forward = lambda segments, **options: forward(model, segments, **options)

    def __getattr__(self, name):
        return getattr(self._model, name)


def costed(model, clock, cost):
    """A model whose pass over some rows takes `cost(rows)` on the clock."""

    def forward(model, segments, **options):
        clock.now += cost(sum(len(segment.tokens) for segment in segments))
        return model.forward(segments, **options)

    return Wrapped(model, forward)


def assemble(folder, target, draft=None, others=(), clock=perf_counter, vault=None, **settings):
    """A runtime from models that a test has wrapped."""
    drafters = [ModelDrafter("model", draft, target.info.vocab_size)] if draft else []
    codec = Codec.from_folder(folder, "target")
    return Runtime(
        Settings(**settings), target, codec, [*others, *drafters], vault=vault, clock=clock
    )
