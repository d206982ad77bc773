"""Whether a model makes the right tool calls, and how much sooner with drafting than without.

The tools, the prompts and the right answers are model-written. Each prompt is asked once of each
engine, in turn, so no drafter has seen its answer. Speeds count from a reply's first token on.
"""

import argparse
import json
import os
import sys
from typing import Any

import jsonschema

import forerun

TEXT, WHOLE, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def tool(name: str, description: str, optional: int = 0, **properties: Any) -> dict[str, Any]:
    """The last `optional` properties are not required."""
    required = list(properties)[: len(properties) - optional]
    parameters = {"type": "object", "properties": properties, "required": required}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool("get_weather", "The weather now.", 1, city=TEXT, unit={"enum": ["celsius", "fahrenheit"]}),
    tool("read_file", "Read a text file.", path=TEXT),
    tool("move_file", "Move or rename a file.", source=TEXT, destination=TEXT),
    tool("run_command", "Run a shell command.", command=TEXT),
    tool("convert_currency", "By ISO codes.", amount=NUMBER, source=TEXT, target=TEXT),
    tool("send_email", "Send an email.", to=TEXT, subject=TEXT, body=TEXT),
    tool("add_to_list", "Add to the shopping list.", items={"type": "array", "items": TEXT}),
    tool("set_light", "Switch a light.", 1, room=TEXT, on={"type": "boolean"}, brightness=WHOLE),
]
# A prompt, its tool, and the arguments that it must have. Case and a last full stop do not count.
CASES: list[tuple[str, str, dict[str, Any]]] = [
    ("What is the weather like in Nairobi?", "get_weather", {"city": "Nairobi"}),
    (
        "Show me what is in src/utils/date_parser.py.",
        "read_file",
        {"path": "src/utils/date_parser.py"},
    ),
    (
        "How much is 250 euros in Japanese yen?",
        "convert_currency",
        {"amount": 250, "source": "EUR", "target": "JPY"},
    ),
    (
        "Rename notes/draft_v2.md to notes/final_report.md.",
        "move_file",
        {"source": "notes/draft_v2.md", "destination": "notes/final_report.md"},
    ),
    (
        "Put eggs, oat milk and basil on my shopping list.",
        "add_to_list",
        {"items": ["eggs", "oat milk", "basil"]},
    ),
    ("Run `git log --oneline -5` for me.", "run_command", {"command": "git log --oneline -5"}),
    ("Turn off the light in the garage.", "set_light", {"room": "garage", "on": False}),
    (
        'Email billing@example.com with the subject "Invoice 4471" and say: The amount is wrong.',
        "send_email",
        {"to": "billing@example.com", "subject": "Invoice 4471", "body": "The amount is wrong"},
    ),
    (
        "How warm is it in Phoenix right now, in Fahrenheit?",
        "get_weather",
        {"city": "Phoenix", "unit": "fahrenheit"},
    ),
    (
        "The build fails. Start by opening /var/log/build/last_run.log.",
        "read_file",
        {"path": "/var/log/build/last_run.log"},
    ),
    (
        "Convert 19.99 US dollars to Swiss francs.",
        "convert_currency",
        {"amount": 19.99, "source": "USD", "target": "CHF"},
    ),
    (
        "Switch on the kitchen light, at brightness 40.",
        "set_light",
        {"room": "kitchen", "on": True, "brightness": 40},
    ),
    (
        "Move downloads/IMG_2041.jpg so that it becomes photos/2024/beach.jpg.",
        "move_file",
        {"source": "downloads/IMG_2041.jpg", "destination": "photos/2024/beach.jpg"},
    ),
    (
        "Please execute: pytest tests/test_cache.py -x",
        "run_command",
        {"command": "pytest tests/test_cache.py -x"},
    ),
    ("We are out of dish soap. Add it to the list.", "add_to_list", {"items": ["dish soap"]}),
    (
        'Tell team@example.org that the meeting has moved to Thursday. Use the subject "New date".',
        "send_email",
        {"to": "team@example.org", "subject": "New date"},
    ),
    ("Quel temps fait-il à Lyon ?", "get_weather", {"city": "Lyon"}),
    ("Which dependencies does pyproject.toml list?", "read_file", {"path": "pyproject.toml"}),
    (
        "I have 1200 British pounds. What is that in Canadian dollars?",
        "convert_currency",
        {"amount": 1200, "source": "GBP", "target": "CAD"},
    ),
    ("Do I need an umbrella in Bergen today?", "get_weather", {"city": "Bergen"}),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}


def calls(reply: forerun.Reply) -> list[tuple[str, dict[str, Any]]]:
    functions = (call["function"] for call in reply.tool_calls)
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def is_right(reply: forerun.Reply, name: str, wanted: dict[str, Any]) -> bool:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        return value.lower().removesuffix(".") if isinstance(value, str) else value

    made = [(n, {key: plain(given.get(key)) for key in wanted}) for n, given in calls(reply)]
    return made == [(name, {key: plain(value) for key, value in wanted.items()})]


def speed(replies: list[forerun.Reply]) -> float:
    stats = [reply.stats for reply in replies if reply.tool_calls]
    return sum(s.completion_tokens - 1 for s in stats) / sum(s.decode_s for s in stats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--dtype", default="q8")
    parser.add_argument("--effort", default="none", help="reasoning_effort")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--limit", type=int, help="ask only this many prompts")
    args = parser.parse_args()
    options = {"tools": TOOLS, "reasoning_effort": args.effort, "temperature": args.temperature}

    plain, drafted = list[forerun.Reply](), list[forerun.Reply]()
    os.environ["FORERUN_PROMPT_CACHE"] = "off"  # or one would read the prompts for the other
    with (
        forerun.load(args.model, dtype=args.dtype, draft=None) as without,
        forerun.load(args.model, dtype=args.dtype) as default,
    ):
        for seed, (prompt, name, wanted) in enumerate(CASES[: args.limit]):
            for engine, replies in ((without, plain), (default, drafted)):
                replies.append(engine.generate(prompt, seed=seed, max_tokens=1000, **options))
            reply, verdict = drafted[-1], is_right(drafted[-1], name, wanted)
            print(
                f"{'right' if verdict else 'WRONG'} {reply.stats.completion_tokens:4} tokens in "
                f"{reply.stats.target_passes:3} passes  {calls(reply) or reply.content!a:.200}",
                flush=True,
            )

    right = sum(is_right(reply, *case[1:]) for reply, case in zip(drafted, CASES, strict=False))
    made = [call for reply in drafted for call in calls(reply)]
    fitting = sum(jsonschema.Draft202012Validator(SCHEMAS[n]).is_valid(given) for n, given in made)
    same = sum(a.token_ids == b.token_ids for a, b in zip(plain, drafted, strict=True))
    print(f"{right} of {len(drafted)} right; {fitting} of {len(made)} calls fit their schema")
    print(f"{same} of {len(drafted)} replies equal plain decoding's")
    print(
        f"replies with calls: plain {speed(plain):.2f} tokens/s, drafted {speed(drafted):.2f}, "
        f"{speed(drafted) / speed(plain):.2f} times"
    )
    sys.exit(fitting < len(made) or same < len(drafted))


if __name__ == "__main__":
    main()
