import math

import numpy as np
import pytest
import torch
import transformers

from forerun.training import student as students
from forerun.training.heads import Heads
from forerun.training.optimise import make_batches, rate_share
from forerun.training.output_layer import sample_vocabulary
from forerun.training.pipeline import training_seconds
from forerun.training.replies import Example
from forerun.training.student import Student, coarsen, kl_divergence, total_variation


def test_losses_count_the_mass_outside_the_top_tokens():
    logits = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log()
    # Token 7 is padding that only the target has.
    p, log_q = coarsen(logits, torch.tensor([[1, 7, 0]]), torch.tensor([[0.5, 0.2, 0.1]]))
    expected = 0.5 * math.log(0.5 / 0.2) + 0.4 * math.log(0.4 / 0.7)
    assert kl_divergence(p, log_q).item() == pytest.approx(expected, abs=1e-6)
    assert total_variation(p, log_q).item() == pytest.approx(0.3, abs=1e-6)


@pytest.mark.parametrize("context", [512, 9])
def test_a_student_that_equals_its_teacher_has_no_loss(tiny_target, tiny_draft, context):
    teacher = transformers.AutoModelForCausalLM.from_pretrained(tiny_target)
    examples = []
    for text, num_prompt in ((b"a short one", 3), (b"and a rather longer one", 8)):
        ids = np.int32(list(text))
        logits = teacher(torch.tensor(ids[None])).logits[0, num_prompt - 1 : -1].detach()
        top = logits.softmax(-1).topk(5)
        examples.append(
            Example(ids[:num_prompt], ids[num_prompt:], top.indices.numpy(), top.values.numpy(), ())
        )
    assert Student(teacher, total_variation, context)(examples, 0) < 1e-5
    other = transformers.AutoModelForCausalLM.from_pretrained(tiny_draft)
    assert Student(other, total_variation, context)(examples, 0) > 0.01


def test_recomputing_activations_gives_the_same_gradients(tiny_draft, monkeypatch):
    ids = np.int32(list(b"some tokens"))
    example = Example(ids[:4], ids[4:], ids[4:, None], np.full((7, 1), 0.9, np.float32), ())
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_draft)
    student, mlp = Student(model, kl_divergence, 512), model.model.layers[0].mlp
    calls, gradients = [], []
    mlp.register_forward_pre_hook(lambda *_: calls.append(len(gradients)))
    for limit in (100, 1):
        monkeypatch.setattr(students, "_RECOMPUTE_ABOVE", limit)
        student([example], 0).backward()
        gradients.append(mlp.up_proj.weight.grad)
        student.zero_grad()
    assert calls == [0, 1, 1]
    torch.testing.assert_close(*gradients)


def test_head_k_is_scored_on_the_token_k_plus_1_ahead():
    reply = np.int32([2, 0, 3, 1])
    hidden = np.random.default_rng(0).normal(size=(3, 4)).astype(np.float16)
    example = Example(reply, reply, reply[:, None], np.ones((4, 1), np.float32), hidden)
    heads = Heads(5, np.eye(4, dtype=np.float32), np.zeros(4, np.float32))
    log_q = torch.tensor(hidden).float().log_softmax(-1)
    first = (log_q[0, 0] + log_q[1, 3] + log_q[2, 1]) / 3
    second, third = (log_q[0, 3] + log_q[1, 1]) / 2, log_q[0, 1]
    expected = -(first + 0.8 * second + 0.64 * third).item()
    assert heads([example], 0).item() == pytest.approx(expected)


def test_the_sampled_vocabulary_gives_an_unbiased_sum():
    weights = torch.linspace(0, 1, 20_000) ** 2
    likely = torch.arange(15_000, 17_000)
    sums = []
    for step in range(50):
        ids, offsets = sample_vocabulary(likely, len(weights), step)
        assert len(ids.unique()) == len(ids) < 4000
        sums.append((weights[ids] * offsets.exp()).sum().item())
    assert np.mean(sums) == pytest.approx(weights.sum().item(), rel=0.015)


def test_each_epoch_has_every_reply_once_in_a_new_order():
    sizes = {f"key{index}": 0.25 for index in range(12)}
    batches = make_batches(sizes, 2)
    assert [len(batch) for batch in batches] == [4] * 6
    first, second = (
        [key for batch in half for key in batch] for half in (batches[:3], batches[3:])
    )
    assert sorted(first) == sorted(second) == sorted(sizes)
    assert first != second
    assert make_batches({"long": 3.0}, 2) == [["long"], ["long"]]


def test_the_rate_rises_then_falls_to_zero():
    assert [rate_share(done) for done in (0, 0.05, 0.525, 1)] == pytest.approx([0.1, 1, 0.5, 0])


@pytest.mark.parametrize(
    ("budget", "spent", "done", "seconds"),
    [(100, 50, 0, 42), (100, 95, 0, 25), (100, 95, 0.8, 5), (math.inf, 95, 0.5, math.inf)],
)
def test_training_gets_the_rest_of_the_budget_or_its_least_share(budget, spent, done, seconds):
    assert training_seconds(budget, spent, done) == pytest.approx(seconds)
