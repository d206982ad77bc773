"""Many requests in the one loop: each gets what it would get alone, whatever befalls the others."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import forerun
from forerun.api import Engine
from forerun.backends.interface import Output
from forerun.engine.scheduler import MAX_RUNNING, Scheduler
from forerun.requests.options import Options
from tests.drafting import Wrapped, assemble, outcome
from tests.native import open_model, random_tokens

SEEDED = {"temperature": 1, "seed": 7, "max_tokens": 60, "logprobs": 0}
PROMPTS = [random_tokens(5 + 37 * i, seed=i) for i in range(8)]


@pytest.fixture
def watched(tiny_target, tiny_draft):
    """Makes an engine that shows each pass of its target to `watch(segments, output)`."""

    def make(watch=lambda segments, output: None, gamma=3, **settings):
        def forward(model, segments, **options):
            output = model.forward(segments, **options)
            watch(segments, output)
            return output

        target, draft = Wrapped(open_model(tiny_target), forward), open_model(tiny_draft)
        return Engine(assemble(tiny_target, target, draft, gamma=gamma, **settings))

    return make


def alone(folder, prompts, **options):
    with forerun.load(folder, draft="none", threads=1) as engine:
        return [outcome(engine.generate(prompt, **options)) for prompt in prompts]


def in_order(results):
    return [result for _, result in sorted(results, key=lambda pair: pair[0])]


def test_threads_are_batched_and_get_their_own_replies(tiny_target, watched):
    sizes = []
    engine = watched(lambda segments, _: sizes.append(len(segments)))
    with engine, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda prompt: engine.generate(prompt, **SEEDED), PROMPTS))
    assert list(map(outcome, replies)) == alone(tiny_target, PROMPTS, **SEEDED)
    assert max(sizes) > 1


def test_a_long_prompt_goes_in_chunks_while_others_stream(watched):
    passes, runtime = [], None

    def watch(segments, _):
        passes.append([len(segment.tokens) for segment in segments])
        if len(passes) == 3:
            long = runtime.prepare(random_tokens(200, seed=9), Options(max_tokens=1))
            runtime.submit(long, lambda event: None)

    with watched(watch, gamma=0) as engine:
        runtime = engine._runtime
        engine.generate("a", max_tokens=9, raw=True)
    assert passes[3:8] == [[1, 64], [1, 64], [1, 64], [1, 8], [1]]


def test_generate_many_reads_lazily_and_goes_on_after_a_bad_prompt(watched):
    taken = []
    prompts = (taken.append(i) or ("" if i == 2 else f"prompt {i}") for i in itertools.count())
    with watched() as engine:
        results = dict(itertools.islice(engine.generate_many(prompts, max_tokens=5), 50))
        assert len(taken) <= 50 + MAX_RUNNING
        assert "empty" in str(results.pop(2))
        for index, reply in results.items():
            assert reply.text == engine.generate(f"prompt {index}", max_tokens=5).text


@pytest.mark.slow
def test_a_burst_far_over_the_budget_waits_and_stays_within_it(tiny_target, watched):
    held = []

    def watch(segments, _):
        kept = sum(len(prefix.tokens) for prefix in engine._runtime._scheduler.store.prefixes)
        held.append((kept + sum(len(s.cache) + len(s.tokens) for s in segments), len(segments)))

    options, prompts = {**SEEDED, "max_tokens": 450}, [f"request {i}" for i in range(8)]
    per_token = 2 * open_model(tiny_target).info.cache_bytes_per_token
    with watched(watch, cache_budget=1100 * per_token) as engine:
        replies = in_order(engine.generate_many(prompts, **options))
    assert list(map(outcome, replies)) == alone(tiny_target, prompts, **options)
    assert max(tokens for tokens, _ in held) <= 1100
    assert max(running for _, running in held) == 3  # which cannot all stay until their ends


@pytest.mark.parametrize("share", [True, False])
def test_prefixes_are_reused_unless_turned_off_or_forgotten(watched, share):
    with watched(share_prefixes=share) as engine:
        cached = [engine.generate(PROMPTS[4], max_tokens=2).stats.cached_tokens for _ in range(2)]
        engine._runtime.forget()
        cached.append(engine.generate(PROMPTS[4], max_tokens=2).stats.cached_tokens)
    assert cached == [0, (len(PROMPTS[4]) - 1) * share, 0]


@pytest.mark.parametrize("fault", ["NaN", "Memory"])
@pytest.mark.parametrize("options", [SEEDED, {"max_tokens": 60}])
def test_a_failing_request_fails_alone(tiny_target, fault, options):
    def forward(model, segments, **settings):
        doomed = [len(s.cache) == 0 and s.tokens[0] == 258 for s in segments]
        if any(doomed) and fault == "Memory":
            raise MemoryError
        output = model.forward(segments, **settings)
        output.logits[np.repeat(doomed, [len(s.logit_rows) for s in segments]), 5] = np.nan
        return output

    with Engine(assemble(tiny_target, Wrapped(open_model(tiny_target), forward))) as engine:
        prompts = [PROMPTS[0], [258, 1], PROMPTS[1]]
        first, failed, last = in_order(engine.generate_many(prompts, **options))
    assert isinstance(failed, forerun.ForerunError)
    assert fault in str(failed)
    assert [outcome(first), outcome(last)] == alone(tiny_target, PROMPTS[:2], **options)


def test_nan_from_the_draft_changes_nothing(tiny_target):
    def forward(model, segments):
        return Output(model.forward(segments).logits * np.float32(np.nan))

    draft = Wrapped(open_model(tiny_target), forward)
    with Engine(assemble(tiny_target, open_model(tiny_target), draft, gamma=3)) as engine:
        assert [outcome(engine.generate("a", **SEEDED))] == alone(tiny_target, "a", **SEEDED)
        assert len(engine.generate("a", temperature=1, max_tokens=9).token_ids) == 9


@pytest.mark.parametrize("how", ["dropped", "closed engine", "interrupted"])
def test_work_stops_within_a_round(watched, how):
    passes, blocked, release = [], threading.Event(), threading.Event()

    def watch(segments, _):
        passes.append(len(segments))
        if len(passes) == 3:
            blocked.set()
            if how == "interrupted":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait()

    engine = watched(watch, gamma=0)
    if how == "interrupted":
        with pytest.raises(KeyboardInterrupt):
            engine.generate("a")
    else:
        stream = engine.stream("a")
        next(stream)
        blocked.wait()
    if how == "closed engine":
        threading.Timer(0.2, release.set).start()
        engine.close()
        for call in (lambda: list(stream), lambda: engine.generate("a")):
            with pytest.raises(forerun.ForerunError, match="closed"):
                call()
        assert len(passes) == 3
        return
    stream = None
    release.set()
    with engine:
        engine.generate("b", max_tokens=2)
    assert passes == [1] * 5


def test_an_engine_that_is_dropped_stops_its_thread(tiny_target):
    before = set(threading.enumerate())
    engine = forerun.load(tiny_target, threads=1)
    (thread,) = set(threading.enumerate()) - before
    del engine
    thread.join(60)
    assert not thread.is_alive()


def test_if_the_loop_dies_every_request_fails(watched, monkeypatch):
    with watched() as engine:
        monkeypatch.setattr(Scheduler, "schedule", lambda self: 1 / 0)
        for _ in range(2):
            with pytest.raises(forerun.ForerunError, match=r"stopped.*ZeroDivisionError"):
                engine.generate("a")
        assert engine._runtime.failure


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_use_after_a_fork_raises(watched):
    with watched() as engine:
        if not (child := os.fork()):
            try:
                engine.generate("a")
            except forerun.ForerunError as error:
                engine.close()
                os._exit(0 if "fork" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert len(engine.generate("a", max_tokens=3).token_ids) == 3
