"""A scripted model that reasons and calls tools, and the questions that it knows."""

from tests.chat.samples import QWEN, SAMPLES
from tests.scripted import make_scripted

TRIP, FACT, BROKEN, BEGUN = "Plan a trip.", "Name a city.", "Break a call.", "The city is"
TWICE, LOOSE, MUSE = "Call twice.", "Call loosely.", "Only think."
RESULTS = ("Sunny.", "Booked.")
CALLS = SAMPLES["json"].reply
ANSWER = "<think>\nBoth worked.\n</think>\n\nAll set. END of story."
THOUGHT = 'Is it {"city": 1}? END? No.'
JSON_ANSWER = '{"city": "Rome"}'
NO_SUCH_TOOL = '<tool_call>\n{"name": "wealth", "arguments": {"city": 7}}\n</tool_call>'
CODE, MARKUP = "Write HTML.", "<script>alert(1)</script><b>x</b>&amp;"
_SHORT = '<tool_call>{"name":"%s","arguments":{}}</tool_call>'
_TURN = "<|im_end|>\n<|im_start|>assistant\n"


def make_agent(folder, template=QWEN):
    script = {
        TRIP + _TURN: CALLS,
        RESULTS[1] + _TURN: ANSWER,
        FACT + _TURN: f"<think>\n{THOUGHT}\n</think>\n\n{JSON_ANSWER}",
        f"{FACT}{_TURN}<think>\n\n</think>\n\n": "Rome, at once.",
        BROKEN + _TURN: NO_SUCH_TOOL,
        TWICE + _TURN: "A." + "".join(_SHORT % name for name in "ab"),
        LOOSE
        + _TURN: '<think>Hm.</think> Yes.\n\n<tool_call>{ "name":"a","arguments":{}}\n</tool_call>',
        MUSE + _TURN: "<think>The answer",
        BEGUN: " Rome.",
        CODE + _TURN: MARKUP,
    }
    return make_scripted(folder, script, template, SAMPLES["json"].tokenizer())
