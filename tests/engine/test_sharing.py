"""No request waits for another to finish, and running out of memory fails as few as can be."""

import itertools
import threading
from dataclasses import replace
from queue import SimpleQueue

import pytest

import forerun
from forerun.api import Engine
from forerun.drafters.self_draft import SelfDrafter
from forerun.engine.scheduler import MAX_RUNNING
from forerun.errors import ForerunError
from forerun.requests.options import Options
from tests.drafting import Wrapped, assemble, outcome
from tests.native import open_model, random_tokens
from tests.tiny import make_checkpoint

SEEDED = {"temperature": 1, "seed": 7, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=8192)


def alone(folder, prompt, **options):
    with forerun.load(folder, draft="none", threads=1) as engine:
        return outcome(engine.generate(prompt, **SEEDED | options))


def play(folder, calls, fails=lambda runtime, segments: False, group_of={}.get, **settings):
    """Submit each call (before which pass, prompt, max_tokens, n) as one client would.

    Returns the rows of each pass and, for each reply, the pass that ended it and its last event.
    """
    passes, ended, done = [], {}, SimpleQueue()

    def submit_due():
        for index, (start, prompt, max_tokens, n) in enumerate(calls):
            if start != len(passes):
                continue
            request = runtime.prepare(prompt, Options(max_tokens=max_tokens, **SEEDED))
            for choice in range(n):

                def emit(event, key=(index, choice)):
                    if isinstance(event, ForerunError) or event.reply:
                        ended[key] = len(passes), event
                        done.put(key)

                runtime.submit(replace(request, choice=choice), emit, group=group_of(index, index))

    def forward(model, segments, **options):
        all_submitted.wait()
        if fails(runtime, segments):
            raise MemoryError
        passes.append([len(segment.tokens) for segment in segments])
        submit_due()
        return model.forward(segments, **options)

    all_submitted = threading.Event()
    with assemble(folder, Wrapped(open_model(folder), forward), **settings) as runtime:
        submit_due()
        all_submitted.set()
        for _ in range(sum(call[-1] for call in calls)):
            done.get(timeout=60)
    return passes, ended


def test_a_short_request_does_not_wait_for_a_long_prompt(folder):
    long, short = random_tokens(7000), [1, 2, 3, 4]
    passes, ended = play(folder, [(0, long, 2, 1), (2, short, 4, 1)])
    assert ended[1, 0][0] == 2 + 4  # a pass for each token
    assert len(passes) <= 7000 / 192 + 5  # of which the long prompt has lost few
    assert outcome(ended[0, 0][1].reply) == alone(folder, long, max_tokens=2)
    assert outcome(ended[1, 0][1].reply) == alone(folder, short, max_tokens=4)


def test_nor_for_more_long_prompts_than_there_are_places(folder):
    crowd = [(0, random_tokens(400, seed=i), 1, 1) for i in range(MAX_RUNNING + 4)]
    _, ended = play(folder, [*crowd, (3, [1, 2, 3], 2, 1)])
    assert ended[len(crowd), 0][0] == 3 + 2


def test_a_stream_of_short_prompts_does_not_stop_a_long_one(folder):
    stream = [(i, random_tokens(190, seed=i), 1, 1) for i in range(1, 30)]
    _, ended = play(folder, [(0, random_tokens(960), 1, 1), *stream])
    assert ended[0, 0][0] <= 10


def test_replies_to_one_long_prompt_read_it_once(folder):
    passes, _ = play(folder, [(0, random_tokens(1920), 2, 8)])
    assert sum(map(sum, passes)) < 1920 + 100


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.slow
def test_two_clients_with_16_replies_each_make_room_for_a_third(folder, share):
    calls = [(0, [1, 2], 60, 16), (0, [3, 4], 60, 16), (9, [5, 6], 4, 1)]
    passes, ended = play(folder, calls, share_prefixes=share)
    assert len(passes[8]) == max(map(len, passes)) == MAX_RUNNING
    assert ended[2, 0][0] == 9 + 4
    _, undisturbed = play(folder, calls[:2])
    for key, (_, event) in undisturbed.items():
        assert outcome(ended[key][1].reply) == outcome(event.reply)


def test_nor_can_one_client_take_all_the_memory(folder):
    budget = 5000 * open_model(folder).info.cache_bytes_per_token
    calls = [(0, [1, 2], 200, 16), (20, random_tokens(900), 4, 1)]
    _, ended = play(folder, calls, cache_budget=budget)
    assert ended[1, 0][0] <= 20 + 900 / 64 + 5


def test_a_request_that_was_paused_does_not_count_its_own_work_as_cached(folder):
    calls = [(0, [1], 99, 30), (1, random_tokens(2000), 2, 1), (9, [2], 9, 1), (9, [3], 9, 1)]
    passes, ended = play(folder, calls, group_of={1: 0}.get)
    assert max(passes[8]) == 64 and max(passes[11]) == 1  # the long prompt was paused
    assert ended[1, 0][1].reply.stats.cached_tokens == 0


def test_a_request_too_large_for_the_real_memory_neither_blocks_others_nor_retries_for_ever(folder):
    def full(runtime, segments):
        return sum(len(job.sequence.cache) for job in runtime._scheduler.running) > 1500

    stream = [(60 + 5 * i, [i, 1], 8, 1) for i in range(60)]
    calls = [(0, [1, 2], 400, 1), (1, random_tokens(3000), 2, 1), *stream]
    passes, ended = play(folder, calls, full)
    assert "Memory ran out" in str(ended.pop((1, 0))[1])
    assert all(event.reply for _, event in ended.values())
    assert ended[2, 0][0] == 60 + 8
    assert sum(map(sum, passes)) < 3 * 1500 + 1200


def test_a_short_request_passes_one_that_waits_for_memory_but_not_for_ever(folder):
    per_token = open_model(folder).info.cache_bytes_per_token
    calls = [(0, random_tokens(600), 40, 1), (1, random_tokens(1500, seed=1), 2, 1)]
    calls += [(6 + 2 * i, [i], 5, 1) for i in range(45)]
    _, ended = play(folder, calls[:3], cache_budget=1800 * per_token)
    assert ended[2, 0][0] < ended[0, 0][0] < ended[1, 0][0]
    _, ended = play(folder, calls, cache_budget=1800 * per_token)
    assert ended[1, 0][0] < ended[len(calls) - 1, 0][0]


def test_kept_prefixes_are_evicted_when_memory_runs_out(folder):
    def full(runtime, segments):
        return len(runtime._scheduler.store.prefixes) >= 2

    calls = [(0, random_tokens(300, seed=i), 2, 1) for i in range(8)]
    _, ended = play(folder, calls, full)
    for i, (_, prompt, _, _) in enumerate(calls):
        assert outcome(ended[i, 0][1].reply) == alone(folder, prompt, max_tokens=2)


def test_requests_that_fit_only_one_at_a_time_take_turns(folder):
    def full(runtime, segments):
        return sum(len(job.sequence.cache) for job in runtime._scheduler.running) > 130

    calls = [(0, random_tokens(50, seed=i), 60, 1) for i in range(3)]
    _, ended = play(folder, [*calls, (0, random_tokens(50, seed=9), 200, 1)], full)
    for i, (_, prompt, _, _) in enumerate(calls):
        assert outcome(ended[i, 0][1].reply) == alone(folder, prompt, max_tokens=60)
    assert "Memory ran out" in str(ended[3, 0][1])  # it does not fit even alone


@pytest.mark.parametrize("crowd", [33, 200])
def test_many_tiny_requests_do_not_evict_a_long_prefix(folder, crowd):
    with forerun.load(folder, draft="none", threads=1) as engine:
        engine.generate(long := [250, *random_tokens(399)], max_tokens=1)
        for i in range(crowd):
            engine.generate([i, 1, 2], max_tokens=1)
        assert engine.generate(long, max_tokens=1).stats.cached_tokens == 399
        assert len(engine._runtime._scheduler.store.prefixes) <= 64


def test_a_draft_that_was_never_verified_is_forgotten(tiny_target):
    passes = itertools.count()

    def forward(model, segments, **options):
        if next(passes) in (5, 6):  # the whole batch, and then its first request alone
            raise MemoryError
        return model.forward(segments, **options)

    target = Wrapped(open_model(tiny_target), forward)
    with Engine(assemble(tiny_target, target, open_model(tiny_target), gamma=3)) as engine:
        replies = dict(engine.generate_many(["a", "b"], max_tokens=61, **SEEDED))
    for i, prompt in enumerate("ab"):
        assert outcome(replies[i]) == alone(tiny_target, prompt, max_tokens=61)
        assert replies[i].stats.accepted == replies[i].stats.drafted > 40


def test_a_drafter_that_runs_out_of_memory_skips_that_request_alone(tiny_target, tiny_draft):
    failures = [MemoryError()]

    def forward(model, segments):
        if failures and len(segments[0].cache) > 30:
            raise failures.pop()
        return model.forward(segments)

    draft = Wrapped(open_model(tiny_draft), forward)
    with Engine(assemble(tiny_target, open_model(tiny_target), draft, gamma=3)) as engine:
        first, second = (engine.generate(p, max_tokens=99, **SEEDED) for p in "ab")
    assert outcome(first) == alone(tiny_target, "a", max_tokens=99)
    assert first.stats.drafted < 30 and second.stats.drafted > 60


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
def test_a_self_drafter_that_fails_in_mid_draft_leaves_the_targets_caches_clean(tiny_target, error):
    prompts, steps = ["a", "bb", "ccc"], []

    def forward(model, segments):
        steps.append(len(segments))
        if len(steps) == 11:
            raise error
        return model.forward(segments)

    drafter = SelfDrafter("skip", Wrapped(open_model(tiny_target), forward), shares_weights=True)
    with Engine(assemble(tiny_target, open_model(tiny_target), None, [drafter], gamma=4)) as engine:
        replies = dict(engine.generate_many(prompts, max_tokens=40, **SEEDED))
    assert len(steps) >= 11
    for i, prompt in enumerate(prompts):
        assert outcome(replies[i]) == alone(tiny_target, prompt, max_tokens=40)


def test_a_drafts_cache_is_kept_with_the_prefix(tiny_target):
    rows = []

    def forward(model, segments):
        rows.extend(len(segment.tokens) for segment in segments)
        return model.forward(segments)

    draft = Wrapped(open_model(tiny_target), forward)
    with Engine(assemble(tiny_target, open_model(tiny_target), draft, gamma=3)) as engine:
        first = engine.generate(random_tokens(150), max_tokens=21)
        for shared in (150, 128):
            rows.clear()
            prompt = [*(first.prompt_token_ids + first.token_ids)[:shared], 1, 2]
            stats = engine.generate(prompt, max_tokens=21).stats
            assert stats.accepted == stats.drafted == 15  # so what was kept is right
            assert sum(rows) < 30


def test_replies_under_way_arrive_before_the_iterators_error(tiny_target):
    def prompts():
        yield from map(str, range(39))
        raise OSError("the disk has gone")

    indices = []
    with forerun.load(tiny_target, threads=1) as engine, pytest.raises(OSError, match="disk"):
        for index, _ in engine.generate_many(prompts(), max_tokens=9):
            indices.append(index)
    assert sorted(indices) == list(range(39))


@pytest.mark.parametrize("method", ["generate", "stream", "generate_many"])
def test_a_plugin_that_calls_its_own_engine_gets_an_error(tiny_target, caplog, method):
    class Recursive:
        def propose(self, token_ids, max_tokens):
            return list(getattr(engine, method)(["a"] if "many" in method else "a"))

    with forerun.load(tiny_target, draft=Recursive(), gamma=2, threads=1) as engine:
        assert len(engine.generate("a", max_tokens=9).token_ids) == 9
    assert "cannot call the engine" in caplog.text
