"""What is trained must be what drafts."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from forerun.checkpoint.source import open_checkpoint
from forerun.drafters.tapped import shortlist
from forerun.drafters.tapped.hinted import HintedDrafter
from forerun.drafters.tapped.shortlist import Scores
from forerun.errors import ForerunError
from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.requests.prompt_file import TaskPrompt
from forerun.settings import Settings
from forerun.training import student
from forerun.training.answering import answer, prepare
from forerun.training.distill import Distillation
from forerun.training.recipe import DistillRecipe
from forerun.training.replies import Replies
from forerun.training.transplant import pieces
from tests.tiny import SPECIAL_TOKENS, VOCAB_SIZE, byte_tokenizer, make_checkpoint, make_family

REPLY_TOKENS = 20


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Some of its tokens are several for a draft with single bytes."""
    saved = json.loads(byte_tokenizer([]).to_str())
    saved["model"]["vocab"] |= {"th": 256, "the": 257, "at": 258}
    saved["model"]["merges"] = [["t", "h"], ["th", "e"], ["a", "t"]]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    return make_checkpoint(tmp_path_factory.mktemp("words"), tokenizer=tokenizer)


def started(runtime, draft):
    recipe = DistillRecipe(out=draft, draft=str(draft))
    method = Distillation(recipe, runtime.settings)
    return method, method.start(runtime)


def test_a_token_is_built_from_its_pieces(target, tiny_draft):
    codec, other = (open_checkpoint(folder).codec() for folder in (target, tiny_draft))
    spellings = pieces(codec, VOCAB_SIZE + 4, other, VOCAB_SIZE)
    assert spellings[256:259] == [tuple(b"th"), tuple(b"the"), tuple(b"at")]
    assert spellings[:256] + spellings[259:] == [(token,) for token in (*range(VOCAB_SIZE), 0)]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granite"])
@pytest.mark.parametrize("trimmed", [False, True])
def test_the_engine_guesses_from_the_logits_that_were_trained(
    target, tmp_path, monkeypatch, family, trimmed
):
    if trimmed:
        monkeypatch.setattr(shortlist, "TRIMMED_FROM", 0)
    settings = Settings(model=target, draft="none", threads=1)
    options, replies = Options(max_tokens=REPLY_TOKENS), Replies(tmp_path / "replies")
    with load_runtime(settings) as runtime:
        ((key, question),) = prepare(runtime, [TaskPrompt("", "the cat sitting")], options).items()
        answer(runtime, [question], replies, 0, 1, lambda **_: None)
        method, module = started(runtime, make_family(tmp_path / "draft", family, vocab_size=256))
    chance = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        if name.endswith((".up", "s.state_weights", "s.state_biases", "logit_weights", "t.weight")):
            parameter.data.normal_(0, 0.5 if "logit" in name else 0.02, generator=chance)
    trained, coarsen = [], student.coarsen
    monkeypatch.setattr(student, "coarsen", lambda x, *r: trained.append(x) or coarsen(x, *r))
    example = replies.read(key)
    module([example], 0)
    (out := tmp_path / "out").mkdir()
    method.save(module, out)

    seen, guesses = [], Scores.guesses

    def note(scores, sampler, vocab_size, path, width):
        done = len(asked[-1].context.tokens) - len(example.prompt)
        if list(path) == example.reply[done : done + len(path)].tolist():
            seen.append((len(path), done + len(path), scores.ids, scores.logits.copy()))
        found = guesses(scores, sampler, vocab_size, path, width)
        return [replace(found[0], token=int(example.reply[done + len(path)]))]

    asked, open_state = [], HintedDrafter.open
    monkeypatch.setattr(HintedDrafter, "open", lambda *a: asked.append(open_state(*a)) or asked[-1])
    monkeypatch.setattr(Scores, "guesses", note)
    with load_runtime(replace(settings, draft=out, gamma=3)) as runtime:
        runtime.finish(question.request)
    assert {depth for depth, *_ in seen} == {0, 1, 2}
    for depth, place, ids, logits in seen:
        assert (len(ids) < VOCAB_SIZE) == trimmed
        np.testing.assert_allclose(logits, trained[depth][place, ids].detach(), atol=0.03)


def test_a_draft_with_more_tables_keeps_its_tokenizer(target, tmp_path):
    with (
        load_runtime(Settings(model=target, draft="none", threads=1)) as runtime,
        pytest.raises(ForerunError, match="cannot be given another tokenizer"),
    ):
        started(runtime, make_family(tmp_path, "gemma4_text", vocab_size=256))
