"""Models with recurrent or sliding layers, through the engine: every drafter, and later turns."""

import itertools

import pytest

import forerun
from forerun.engine.budget import SLACK_TOKENS
from tests.cases import slow_but
from tests.chat.samples import TOOLS
from tests.drafting import Oracle, assert_all_origins, finish, outcome
from tests.engine.test_same_answer import MODES, compare, plain
from tests.native import open_model
from tests.tiny import CHATML, DRAFT_NOISE, byte_tokenizer, edit_json, make_family
from tests.vocabularies import metaspace

FORGETFUL = ["qwen3_5_text", "qwen3_5_moe_text", "lfm2", "gemma4_text", "gpt_oss"]
# As Qwen's does, it opens the reasoning in the prompt, and leaves that out of earlier turns.
REWRITES = CHATML.replace("assistant\\n'", "assistant\\n<think>\\n\\n</think>\\n\\n'")
SYSTEM = {"role": "system", "content": "You are a careful guide to the rivers of Europe. " * 5}
END = 258
LONG = {"max_tokens": 150, "logit_bias": dict.fromkeys([*range(32), *range(127, 259)], -100)}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def make_chat_model(folder, family, **options):
    options |= {"generation_config": {"eos_token_id": END}, "max_position_embeddings": 8192}
    make_family(folder, family, **options)
    edit_json(folder / "tokenizer_config.json", chat_template=REWRITES)
    return folder


@pytest.fixture(scope="module", params=slow_but(["qwen3_5_text"], FORGETFUL))
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"), family)


def ends(reply):
    """Of each message in its prompt."""
    return [i + 1 for i, token in enumerate(reply.prompt_token_ids) if token == END]


def answer(engine, folder, messages, **options):
    """A reply that is checked against a cold, plain one."""
    reply = engine.generate(messages, **LONG | options)
    assert outcome(reply) == outcome(plain(folder, prompt=messages, **LONG | options))
    return reply


@pytest.mark.parametrize("mode", MODES)
def test_a_second_turn_starts_from_the_end_of_the_first_question(folder, mode):
    mode, messages = mode | {"max_tokens": 150}, [SYSTEM, user("Name a river.")]
    with forerun.load(folder, draft=folder, gamma=3, threads=1) as engine:
        first = answer(engine, folder, messages, **mode)
        messages += [assistant(first.text), user("And another?")]
        second = answer(engine, folder, messages, **mode)
        again = answer(engine, folder, messages, **mode)
    assert ends(first)[-1] <= second.stats.cached_tokens < len(first.prompt_token_ids)
    assert again.stats.cached_tokens >= ends(second)[-1]
    # The draft is the target, so a wrong state in its own cache would show as a refusal.
    assert all(r.stats.accepted == r.stats.drafted > 90 for r in (first, second, again))


def test_another_conversation_starts_from_the_end_of_the_system_prompt(folder):
    with forerun.load(folder, draft="none", threads=1) as engine:
        first = answer(engine, folder, [SYSTEM, user("Name a river. " * 20)])
        second = answer(engine, folder, [SYSTEM, user("Where is Oslo?")])
    assert second.stats.cached_tokens >= ends(first)[0]


def test_or_from_the_end_of_what_the_template_itself_puts_first(tmp_path):
    """As gpt-oss's does: two messages, each ended by a token that does not end a reply."""
    tokenizer = byte_tokenizer(("<|return|>", "<|im_start|>", "<|end|>"))
    folder = make_family(tmp_path, "gpt_oss", tokenizer=tokenizer)
    own = "<|im_start|>system: Be brief.<|end|><|im_start|>tools: None so far.<|end|>"
    template = own + CHATML.replace("<|im_end|>", "<|end|>")
    with forerun.load(folder, draft="none", chat_template=template, threads=1) as engine:
        first = engine.generate("Name a river. " * 20, max_tokens=4)
        second = engine.generate("Where is Oslo?", max_tokens=4)
    assert second.stats.cached_tokens == ends(first)[1]


def test_an_edited_last_message_is_read_from_where_its_turn_began(tmp_path, family):
    folder, messages = make_chat_model(tmp_path, family), [SYSTEM]
    edit_json(folder / "tokenizer_config.json", chat_template=CHATML)
    with forerun.load(folder, draft="none", threads=1) as engine:
        for question in ("One? ", "Two? ", "Three? "):
            messages.append(user(question * 40))
            last = answer(engine, folder, messages, max_tokens=20)
            messages.append(assistant(last.text))
        for edit in ("Four? ", "Five? "):
            edited = answer(engine, folder, [*messages[:-2], user(edit * 40)], max_tokens=4)
            assert edited.stats.cached_tokens >= last.stats.cached_tokens > ends(last)[-3]


def test_a_start_that_two_prompts_share_is_saved_for_the_third(folder):
    start, cached = SYSTEM["content"], []
    with forerun.load(folder, draft="none", threads=1) as engine:
        for letter in "abc":
            reply = answer(engine, folder, start + letter * 200, raw=True, max_tokens=4)
            cached.append(reply.stats.cached_tokens)
    assert cached == [0, 0, len(start) // 64 * 64]


def test_the_users_last_question_stays_within_reach_over_calls_and_results(folder):
    messages = [user("Plan a trip. " * 20)]
    with forerun.load(folder, draft="none", threads=1) as engine:
        first = answer(engine, folder, messages, max_tokens=4)
        for step in range(4):
            messages += [assistant("Looking."), {"role": "tool", "content": f"{step} " * 60}]
            reply = answer(engine, folder, messages, max_tokens=4)
            assert reply.stats.cached_tokens >= ends(reply)[-3]
        rewritten = [messages[0], assistant("Done."), user("Thank you.")]
        assert answer(engine, folder, rewritten, max_tokens=4).stats.cached_tokens >= ends(first)[0]


@pytest.mark.parametrize("mode", MODES)
def test_drafting_may_go_on_and_off(folder, mode):
    class Fitful(Oracle):
        rounds = itertools.cycle([True, False, False, True, True, False])

        def propose(self, token_ids, max_tokens):
            return super().propose(token_ids, max_tokens) if next(self.rounds) else []

    mode = mode | {"logit_bias": LONG["logit_bias"]}
    (event,) = compare(folder, [mode], draft=Fitful(plain(folder, **mode), 0.2), gamma=4)
    assert_all_origins(event)
    assert event.tally.origins["plain"] > 10


@pytest.mark.parametrize("draft", ["recycle", "skip", "skip:0", "foreign"])
@pytest.mark.slow
def test_the_other_drafters(folder, family, tmp_path, draft):
    if draft == "foreign":
        draft = make_family(tmp_path, family, tokenizer=metaspace())
    modes = [mode | {"logit_bias": LONG["logit_bias"]} for mode in (*MODES, MODES[0])]
    events = compare(folder, modes, draft=draft, gamma=3)
    assert all(event.reply.stats.drafted > 50 for event in events)


def test_replies_in_a_batch_equal_those_alone(folder, family, tmp_path):
    draft = make_chat_model(tmp_path, family, noise=DRAFT_NOISE)
    prompts = [[SYSTEM, user("Why? " * n)] for n in (1, 1, 30, 7, 60)]
    options = LONG | {"max_tokens": 40}
    with forerun.load(folder, draft=[draft, "lookup"], threads=2) as engine:
        replies = [reply for _, reply in sorted(engine.generate_many(prompts, **options))]
    assert sum(reply.stats.cached_tokens for reply in replies) > 0
    for reply, prompt in zip(replies, prompts, strict=True):
        assert outcome(reply) == outcome(plain(folder, prompt=prompt, **options))


def test_a_forced_call_is_drafted_and_equals_the_plain_one(folder):
    options = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 60}
    with forerun.load(folder, draft="lookup", gamma=4, threads=1) as engine:
        event = finish(engine, "Plan a trip.", **options)
    assert "<tool_call>" in event.reply.text
    assert event.reply.stats.accepted > 0
    assert outcome(event.reply) == outcome(plain(folder, prompt="Plan a trip.", **options))


def test_states_are_saved_only_where_the_budget_has_room(tmp_path):
    folder = make_chat_model(tmp_path, "qwen3_5_text", linear_key_head_dim=64)
    info, messages = open_model(folder).info, [SYSTEM, user("Name a river.")]
    state = info.cache_bounds.state_bytes
    for states, is_saved in ((3.5, False), (4.5, True)):
        memory = int(info.weight_bytes + states * state)
        with forerun.load(folder, draft="none", memory=memory, threads=1) as engine:
            left = (states - 1 - is_saved) * state / info.cache_bytes_per_token
            assert engine._runtime.context == pytest.approx(left - SLACK_TOKENS, abs=2)
            cached = [engine.generate(messages, max_tokens=4).stats.cached_tokens for _ in "ab"]
        assert (cached[1] > 0) == is_saved


def test_a_window_is_saved_even_where_it_takes_much_of_the_budget(tmp_path):
    folder = make_chat_model(tmp_path, "mistral", sliding_window=300)
    info, messages = open_model(folder).info, [user("Name a river. " * 30)]
    memory = info.weight_bytes + 1200 * info.cache_bytes_per_token
    with forerun.load(folder, draft="none", memory=memory, threads=1) as engine:
        replies = [engine.generate(messages, **LONG) for _ in "ab"]
    assert replies[1].stats.cached_tokens >= ends(replies[0])[0]


def test_sliding_layers_leave_room_for_a_longer_context(tmp_path):
    contexts = []
    for window in (8, 100_000):
        sizes = {"sliding_window": window, "max_position_embeddings": 100_000}
        with forerun.load(make_family(tmp_path, "gpt_oss", **sizes), memory="30MB") as engine:
            contexts.append(engine._runtime.context)
    assert 1.9 < contexts[0] / contexts[1] < 2
