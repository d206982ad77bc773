"""What a new engine gets back from disk, for each kind of layer and drafter."""

import os
import shutil
from dataclasses import replace

import pytest

import forerun
from forerun.backends.native import tensors
from forerun.backends.native.model import NativeModel
from forerun.drafters.tapped.states import ReadingState
from forerun.engine.disk import SHORTEST_PROMPT
from forerun.requests.options import Options
from tests.cases import slow_after, slow_but
from tests.drafters.tapped import published
from tests.drafters.tapped.test_same_answer import LETTERS, for_letters
from tests.drafting import Wrapped, assemble, assert_all_origins, finish, outcome
from tests.engine.restarts import OPTIONS, RULES, after_restart, ask, cached, checked
from tests.engine.test_forgetting import FORGETFUL, assistant, ends, make_chat_model, user
from tests.native import open_model, random_tokens
from tests.tiny import CHATML, DRAFT_NOISE, edit_json, make_checkpoint, make_family
from tests.vocabularies import metaspace

pytestmark = pytest.mark.usefixtures("vault")
SEEDED = {"temperature": 1, "seed": 3}
# Whole pages alone, beside a recurrent state, beside a window; and a window alone.
KINDS = ["llama", "qwen3_5_text", "gpt_oss", "phi3"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_chat_model(tmp_path_factory.mktemp("chat"), "llama")


@pytest.fixture
def rows(monkeypatch):
    """For each pass of a language model: its folder's name, and the tokens that it read."""
    passes, forward = [], NativeModel.forward

    def watched(model, segments, **options):
        passes.append((model.info.name.rpartition("/")[2], sum(len(s.tokens) for s in segments)))
        return forward(model, segments, **options)

    monkeypatch.setattr(NativeModel, "forward", watched)
    return passes


@pytest.mark.parametrize("dtype", slow_but(["q8"], ["q8", "f32"]))
@pytest.mark.parametrize("family", slow_but(KINDS, sorted({*KINDS, *FORGETFUL, "mistral"})))
def test_a_new_question_a_second_turn_and_a_repeat_go_on_from_disk(tmp_path, family, dtype):
    folder = tmp_path / "model"
    make_family(folder, family, generation_config={"eos_token_id": 258}, **long_context(family))
    settings = {"dtype": dtype, "draft": "skip", "gamma": 3}
    first = checked(folder, ask("Name a river. " * 9), **settings).reply
    assert first.stats.cached_tokens == 0
    assert cached(folder, ask("Where is Oslo?"), SEEDED, **settings) == ends(first)[0]
    again = cached(folder, ask("Name a river. " * 9), **settings)
    assert again >= ends(first)[1]
    turn = [*ask("Name a river. " * 9), assistant(first.text), user("And another?")]
    whole = len(first.prompt_token_ids) + len(first.token_ids) - 1
    assert cached(folder, turn, **settings) == whole


def long_context(family):
    sizes = {"max_position_embeddings": 8192}
    return sizes | {"original_max_position_embeddings": 4096} if family == "phi3" else sizes


@pytest.mark.parametrize("family", slow_after(2, KINDS[:3]))
def test_raw_prompts_share_whole_pages_and_a_forgetful_model_learns_where(tmp_path, family):
    folder, start = make_chat_model(tmp_path / "model", family), random_tokens(400)
    found = [cached(folder, start + [letter] * 200) for letter in range(3)]
    assert found == [0, 384 if family == "llama" else 0, 384]


def test_a_state_at_an_edited_system_prompts_end_is_saved_and_stays_in_use(tmp_path, vault):
    folder = make_chat_model(tmp_path / "model", "qwen3_5_text")
    edited = RULES | {"content": RULES["content"].replace("Rule 9", "Law 9")}
    after_restart(folder, ask("Why?"))
    first = after_restart(folder, ask("Why?", edited)).reply
    turn = [*ask("Why?", edited), assistant(first.text), user("And another?")]
    assert cached(folder, turn) > ends(first)[0]
    newest = vault.files()[-1].used_ns
    for file in vault.files():
        if file.used_ns < newest - 10**5:  # not used by that turn
            os.unlink(file.path)
    assert cached(folder, ask("How?", edited)) == ends(first)[0]


def test_a_message_that_the_template_leaves_open_ends_before_the_next(folder):
    template = CHATML.replace("'<|im_end|>\\n'", "('' if loop.first else '<|im_end|>\\n')")
    first = checked(folder, ask("Why?"), chat_template=template).reply
    second_start = first.prompt_token_ids.index(257, 1)
    assert cached(folder, ask("How?"), chat_template=template) == second_start


def test_the_disk_adds_to_what_memory_has_and_gives_back_what_it_evicts(folder):
    text = random_tokens(900)
    after_restart(folder, text)
    with forerun.load(folder, draft=folder, gamma=3, threads=1) as engine:
        engine.generate([*text[:300], *random_tokens(500, seed=1)], **OPTIONS)
        reply = engine.generate([*text, 1], **OPTIONS)
        assert reply.stats.cached_tokens == 899
        assert reply.stats.accepted == reply.stats.drafted > 0  # so the draft has its own text too
        assert outcome(reply) == outcome(
            after_restart(folder, [*text, 1], share_prefixes=False).reply
        )
        engine.generate(other := random_tokens(700, seed=2), **OPTIONS)
        assert engine._runtime._scheduler.evict_prefixes()
        assert engine.generate(other, **OPTIONS).stats.cached_tokens == 699


def test_a_page_is_written_once_and_conversations_share_it(folder, vault):
    def inodes():
        return {(path, path.stat().st_ino) for path in vault.folder.glob("*.page")}

    after_restart(folder, ask("Why?"))
    first = inodes()
    after_restart(folder, ask("Why?"))
    assert inodes() == first and len(first) > 10
    after_restart(folder, ask("Where is Oslo?"))
    assert first < inodes() and len(inodes() - first) <= 3


def test_what_was_read_before_the_engine_closed_is_kept(folder, vault):
    def forward(model, segments, **options):
        if len(segments[0].cache) == 384:
            runtime._worker.stop()
        return model.forward(segments, **options)

    target, text = Wrapped(open_model(folder), forward), random_tokens(2000)
    runtime = assemble(folder, target, vault=vault)
    with runtime, pytest.raises(forerun.ForerunError, match="closed"):
        finish(runtime, text)
    assert cached(folder, text) == 576


def test_a_prompt_that_is_scored_is_read_whole(folder):
    text = random_tokens(400)
    after_restart(folder, text)
    with forerun.load(folder, draft="none", threads=1) as engine:
        request = engine._runtime.prepare(text, Options(max_tokens=1, logprobs=0))
        ending = engine._runtime.finish(replace(request, scores_prompt=True))
    assert len(ending.prompt_logprobs) == 399


def test_other_weights_dtypes_rope_settings_and_releases_miss(tmp_path, monkeypatch):
    folder, text = make_checkpoint(tmp_path / "model"), random_tokens(300)

    def is_new(**settings):
        return [cached(folder, text, **settings) for _ in "ab"] == [0, 299]

    assert is_new() and is_new(dtype="q8") and is_new(dtype="bf16")
    assert cached(folder, text, threads=2) == 299
    edit_json(folder / "config.json", rope_theta=777.0, rope_parameters=None)
    assert is_new()
    other = make_checkpoint(tmp_path / "other", noise=DRAFT_NOISE)
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
    assert is_new()
    monkeypatch.setattr(tensors, "_CODE", tensors._CODE[1:])
    assert is_new()


def test_longrope_misses_for_a_context_that_has_other_frequencies(tmp_path):
    folder, text = make_family(tmp_path / "model", "phi3"), random_tokens(300)
    found = [cached(folder, text, context=context) for context in (500, 4000, 4000, 400)]
    assert found == [0, 0, 299, 299]


def test_weights_that_change_while_they_load_are_not_stored(tmp_path, vault, monkeypatch):
    folder, load = make_checkpoint(tmp_path / "model"), tensors.load_matrices

    def touching(*arguments):
        (folder / "model.safetensors").touch()
        return load(*arguments)

    monkeypatch.setattr(tensors, "load_matrices", touching)
    after_restart(folder, random_tokens(300))
    assert not vault.files()


@pytest.mark.parametrize(
    ("variable", "settings"),
    slow_after(
        3,
        [
            ("FORERUN_CACHE", {}),
            ("FORERUN_PROMPT_CACHE", {}),
            (None, {"share_prefixes": False}),
            (None, {"backend": "torch"}),
        ],
    ),
)
def test_when_it_is_off_nothing_is_read_or_written(folder, vault, monkeypatch, variable, settings):
    after_restart(folder, ask("Why?"))
    before = vault.files()
    if variable:
        monkeypatch.setenv(variable, "off")
    assert after_restart(folder, ask("How?"), **settings).reply.stats.cached_tokens == 0
    assert vault.files() == before


def test_a_short_prompt_leaves_nothing(folder, tmp_path):
    after_restart(folder, random_tokens(SHORTEST_PROMPT - 1))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", slow_after(2, ["sibling", "foreign", "recurrent"]))
def test_a_draft_model_reads_only_the_new_question(tmp_path, rows, kind):
    family = "qwen3_5_text" if kind == "recurrent" else "llama"
    target = make_chat_model(tmp_path / "target", family)
    changes = {"tokenizer": metaspace()} if kind == "foreign" else {"noise": DRAFT_NOISE}
    draft = make_family(tmp_path / "draft", family, max_position_embeddings=8192, **changes)
    rules, settings = RULES | {"content": RULES["content"] * 3}, {"draft": draft, "gamma": 2}
    options, endings = {"max_tokens": 60}, []

    def read_by_draft(question):
        rows.clear()
        endings.append(checked(target, ask(question, rules), options, **settings))
        return sum(count for name, count in rows if name == "draft" and count > 16)

    assert read_by_draft("Name a river. " * 9) > 900
    for question in "Why?", "Where is Oslo? " * 16:  # each alone would have another excerpt
        assert read_by_draft(question) < len(question) + 100
        assert endings[-1].reply.stats.drafted > 30
    if kind != "foreign":
        assert_all_origins(*endings[1:])


def test_a_restored_draft_guesses_as_it_would_from_memory(folder):
    text = random_tokens(900)
    for ending in [1] * 30, [2] * 40:
        stats = after_restart(folder, text + ending, draft=folder, gamma=3).reply.stats
    assert stats.cached_tokens == 896 and stats.accepted == stats.drafted > 10


def test_the_first_token_does_not_wait_for_a_draft_that_was_not_stored(tmp_path, folder, rows):
    draft = make_chat_model(tmp_path / "draft", "llama", noise=DRAFT_NOISE)
    after_restart(folder, ask("Why?"))
    rows.clear()
    ending = checked(folder, ask("How?"), {"max_tokens": 80}, draft=draft, gamma=2)
    assert rows[0][0] != "draft" and rows[0][1] < 64 and rows[1] == ("draft", 192)
    assert_all_origins(ending)


@pytest.mark.parametrize(
    "name",
    slow_after(2, ["eagle3 original", "dflash z-lab", "mtp", "dspark DeepSpec", "assistant"]),
)
def test_a_drafter_that_reads_hidden_states_goes_on_as_from_memory(tmp_path, monkeypatch, name):
    def closing(state, close=ReadingState.close):
        pages = range(0, len(state.cache) - 64, 64)
        caches.append(b"".join(state.cache.memory.whole_page(slot).tobytes() for slot in pages))
        return close(state)

    monkeypatch.setattr(ReadingState, "close", closing)
    case, caches = published.CASES[name], []
    target = published.make_target(tmp_path / "target", case.target, vocab_size=LETTERS)
    case = replace(case, config=for_letters(case.config))
    settings = {"draft": published.make_drafter(tmp_path / "draft", case), "gamma": 3}
    options, text = (
        {"max_tokens": 60, "logit_bias": None, "temperature": 1.5, "seed": 4},
        random_tokens(300, LETTERS),
    )
    with forerun.load(target, threads=1, **settings) as engine:
        first = engine.generate(text, **OPTIONS | options)
    longer = [*text, *first.token_ids, 1, 2, 3]
    restored = checked(target, longer, options, **settings)
    cold = after_restart(target, longer, options, share_prefixes=False, **settings)
    assert restored.reply.stats.cached_tokens == 359
    assert restored.tally.origins == cold.tally.origins
    assert name == "assistant" or caches[1] == caches[2] != b""  # which has no cache of its own
    assert restored.reply.stats.accepted > 0 and restored.tally.origins["corrected"] > 0

    after_restart(target, other := text[::-1], options)  # which leaves nothing for the drafter
    alone = checked(target, other, options, **settings)
    assert alone.reply.stats.cached_tokens == 299
    assert alone.reply.stats.accepted > 0 and alone.tally.origins["corrected"] > 0
