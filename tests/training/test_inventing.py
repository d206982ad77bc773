import random
from itertools import islice

import pytest

from forerun.loading.start import load_runtime
from forerun.requests.options import Options
from forerun.settings import Settings
from forerun.training.inventing import Inventor
from forerun.training.openings import opening

THINKS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def runtime(tiny_target):
    settings = Settings(model=tiny_target, draft="none", threads=1, chat_template=THINKS)
    with load_runtime(settings) as runtime:
        yield runtime


def turns(runtime, count, languages=(), **options):
    return list(islice(Inventor(runtime, Options(**options), languages).turns(0), count))


def text(runtime, request):
    return runtime.codec.decode(request.prompt_ids, with_special=True)


def test_the_model_goes_on_from_an_open_user_turn(runtime):
    for turn in turns(runtime, 40):
        begun, question = text(runtime, turn.request), turn.question("THE REST")
        assert begun.startswith("<|im_start|>user\n") and "<|im_end|>" not in begun
        assert (
            text(runtime, question.request)
            .replace(" THE", "THE")
            .startswith(begun.rstrip(" ") + "THE REST<|im_end|>")
        )
        assert turn.request.sampling.temperature > 0 == question.request.sampling.temperature


@pytest.mark.parametrize(("effort", "ways"), [(None, {False, True}), ("none", {True})])
def test_a_model_that_thinks_is_asked_both_ways_unless_told(runtime, effort, ways):
    questions = (turn.question("x") for turn in turns(runtime, 20, reasoning_effort=effort))
    assert {text(runtime, each.request).endswith("</think>") for each in questions} == ways


def test_the_line_that_asks_for_a_language_is_no_part_of_the_prompt(runtime):
    steered = [t for t in turns(runtime, 50, ["Welsh"]) if "in Welsh" in text(runtime, t.request)]
    assert 30 < len(steered) < 50
    assert all("user\nPam?<|" in text(runtime, turn.question("Pam?").request) for turn in steered)
    assert steered[0].question(" \n") is None


def test_openings_seldom_repeat():
    assert len({opening(random.Random(number), ()).text for number in range(500)}) > 400
