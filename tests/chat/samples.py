"""Tools, and for each reply format a small template and a reply, all written for these tests."""

import json
from typing import NamedTuple

from tokenizers import AddedToken

from tests.tiny import SPECIAL_TOKENS, byte_tokenizer


def tool(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required), **more}
    function = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, arguments, *, read=False, id="call_0"):
    """In OpenAI's form, or with `read` as a name and a mapping."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    if read:
        return name, json.loads(text)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": text}}


def read(calls):
    return [call(**each["function"], read=True) for each in calls]


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
WEATHER = tool("weather", {"city": STRING}, ["city"])
BOOK = tool(
    "book",
    {
        "city": STRING,
        "code": STRING,
        "days": {"type": "integer", "minimum": 1},
        "guest": {"type": "object", "properties": {"age": INTEGER, "name": STRING}},
        "meals": {"type": "array", "items": {"type": "string", "enum": ["lunch", "dinner"]}},
        "paid": {"type": "boolean"},
    },
    ["city", "days"],
)
TOOLS = [WEATHER, BOOK, tool("weather_map", {})]
ARGUMENTS = {
    "city": "São Paulo",
    "code": "12",
    "days": 3,
    "guest": {"age": 30, "name": "A"},
    "meals": ["lunch", "dinner"],
    "paid": True,
}
PARIS, OSLO = ("weather", {"city": "Paris"}), ("book", {"city": " Oslo\n", "days": 2})

_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"


def chatml(calls, reasoning="", opening="", signs=""):
    """`calls` renders the call `c`, and `reasoning` the message `m`'s."""
    return (
        f"{{# {signs} #}}{_TOOLS}{{% for m in messages %}}<|im_start|>{{{{ m.role + '\\n' }}}}"
        f"{{% if m.reasoning_content %}}{reasoning}{{% endif %}}{{{{ m.content }}}}"
        f"{{% for t in m.tool_calls or [] %}}{{% set c = t.function %}}{calls}{{% endfor %}}"
        "<|im_end|>{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}"
        f"{opening}{{% endif %}}"
    )


THINKS = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
JSON_CALLS = (
    "{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
    '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}\n</tool_call>'
)
QWEN = chatml(JSON_CALLS, THINKS, SWITCH)
OPENS_THINKING = chatml(JSON_CALLS, THINKS, "<think>\n{{ '' }}")
DROPS_CALLS = chatml("", "", SWITCH, "<tool_call>")


class Sample(NamedTuple):
    """`reply` has the `reasoning`, the `content` and the `calls`."""

    signs: str
    reply: str
    special: tuple[str, ...] = ()
    ordinary: tuple[str, ...] = ()  # added tokens that are not special
    reasoning: str = "Hm."
    content: str = "On it."
    calls: tuple = (PARIS, OSLO)

    @property
    def template(self):
        return chatml("", signs=self.signs)

    def tokenizer(self):
        tokenizer = byte_tokenizer([*SPECIAL_TOKENS, *self.special])
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in self.ordinary])
        return tokenizer


_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_PARIS, _OSLO = '{"city": "Paris"}', r'{"city": " Oslo\n", "days": 2}'
_JSON = (
    "<think>\nHm.\n</think>\n\nOn it.\n"
    f'<tool_call>\n{{"name": "weather", "arguments": {_PARIS}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "book", "arguments": {_OSLO}}}\n</tool_call>'
)
_LIST = f'[{{"name": "weather", "arguments": {_PARIS}}}, {{"name": "book", "arguments": {_OSLO}}}]'
_MISTRAL = ("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
_HARMONY = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>")
_ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
SAMPLES = {
    "json": Sample("<tool_call> </think>", _JSON, ordinary=_TAGS),
    "json, with tags in pieces": Sample("<tool_call> </think>", _JSON),
    "json, with special tags": Sample("<tool_call>", _JSON, _TAGS),
    "json, as a list": Sample("<tool_call>", f"On it.<tool_call>{_LIST}</tool_call>", reasoning=""),
    "xml": Sample(
        "<tool_call><function=<parameter=",
        "<think>\nHm.\n</think>\n\nOn it.\n\n<tool_call>\n<function=weather>\n<parameter=city>\n"
        "Paris\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=book>\n"
        "<parameter=days>\n2\n</parameter>\n<parameter=city>\n Oslo\n\n</parameter>\n"
        "</function>\n</tool_call>",
        ordinary=_TAGS,
    ),
    "gemma 4": Sample(
        "<|tool_call><tool_call|>",
        '<|channel>thought\nHm.\n<channel|>On it.<|tool_call>call:weather{city:<|"|>Paris<|"|>}'
        '<tool_call|><|tool_call>call:book{city:<|"|> Oslo\n<|"|>,days:2}<tool_call|>',
        ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    ),
    "llama 3": Sample(
        '<|start_header_id|> "parameters"',
        f'{{"name": "weather", "parameters": {_PARIS}}}',
        reasoning="",
        content="",
        calls=(PARIS,),
    ),
    "llama 3, tagged": Sample(
        '<|start_header_id|> "parameters"',
        f'On it.<|python_tag|>{{"type": "function", "name": "book", "parameters": {_OSLO}}}',
        ("<|python_tag|>",),
        reasoning="",
        calls=(OSLO,),
    ),
    "ministral": Sample(
        "[TOOL_CALLS][ARGS]",
        f"[THINK]Hm.[/THINK]On it.[TOOL_CALLS]weather[ARGS]{_PARIS}[TOOL_CALLS]book[ARGS]{_OSLO}",
        _MISTRAL,
    ),
    "mistral small": Sample(
        "[TOOL_CALLS][CALL_ID][ARGS]",
        f"[THINK]Hm.[/THINK]On it.[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_PARIS}",
        _MISTRAL,
        calls=(PARIS,),
    ),
    "mistral nemo": Sample(
        "[TOOL_CALLS]", f"On it.[TOOL_CALLS]{_LIST}", ("[TOOL_CALLS]",), reasoning=""
    ),
    "granite 3": Sample(
        "<|tool_call|><|start_of_role|>",
        f"On it.<|tool_call|>{_LIST}",
        ("<|tool_call|>",),
        reasoning="",
    ),
    "lfm2": Sample(
        "<|tool_call_start|> </think>",
        "<think>Hm.</think><|tool_call_start|>[weather(city='Paris'), "
        'book(city=" Oslo\\n", days=2)]<|tool_call_end|>On it.',
        ("<|tool_call_start|>", "<|tool_call_end|>"),
    ),
    "gpt-oss": Sample(
        "".join(_HARMONY),
        f"{_ANALYSIS}<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.book <|constrain|>json<|message|>{_OSLO}",
        _HARMONY,
        calls=(OSLO,),
    ),
    "gpt-oss, recipient first": Sample(
        "".join(_HARMONY),
        f"{_ANALYSIS} to=functions.weather<|channel|>commentary json<|message|>{_PARIS}",
        _HARMONY,
        content="",
        calls=(PARIS,),
    ),
    "gpt-oss, final": Sample(
        "".join(_HARMONY), f"{_ANALYSIS}<|channel|>final<|message|>On it.", _HARMONY, calls=()
    ),
}
