"""A task of two steps through five client libraries, against a server on this machine.

    pip install openai anthropic langchain langchain-openai "pydantic-ai-slim[openai]" openai-agents
    forerun serve --model HuggingFaceTB/SmolLM3-3B --dtype q8
    python benchmarks/agent_clients.py

Only the first tool knows the parcel's number, and only the second where that parcel is. For the
official packages it also prints how much of each turn's prompt the server had to read.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

# Without the second sentence, SmolLM3 makes both calls at once, and invents the number.
TASK = (
    "Find the tracking number of order A-1042, then use it to tell me where the parcel is now. "
    "Call only one tool at a time, and wait for its result."
)
MODEL, KEY, MAX_TURNS = "any", "unused", 5
called: list[str] = []


def get_tracking_number(order_id: str) -> str:
    """Look up the tracking number of an order."""
    called.append(order_id)
    return json.dumps({"tracking_number": "ZX-77315" if order_id == "A-1042" else None})


def locate_parcel(tracking_number: str) -> str:
    """Say where the parcel with this tracking number is."""
    called.append(tracking_number)
    return json.dumps({"location": "Rotterdam" if tracking_number == "ZX-77315" else None})


FUNCTIONS = {function.__name__: function for function in (get_tracking_number, locate_parcel)}


def described(schema_key: str) -> list[Any]:
    def schema(key: str) -> dict[str, Any]:
        return {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}

    return [
        {"name": name, "description": f.__doc__, schema_key: schema(f.__code__.co_varnames[0])}
        for name, f in FUNCTIONS.items()
    ]


def report(prompt: int, cached: int, written: int) -> None:
    print(f"  a prompt of {prompt} tokens, {prompt - cached} of them read; {written} written")


def openai_chat(url: str) -> str:
    from openai import OpenAI

    client, messages = OpenAI(base_url=f"{url}/v1", api_key=KEY), list[Any]()
    tools: Any = [{"type": "function", "function": each} for each in described("parameters")]
    messages.append({"role": "user", "content": TASK})
    for _ in range(MAX_TURNS):
        reply: Any = client.chat.completions.create(model=MODEL, messages=messages, tools=tools)
        message, usage = reply.choices[0].message, reply.usage
        report(
            usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
        )
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return str(message.content)


def openai_responses(url: str) -> str:
    from openai import OpenAI

    client, items = OpenAI(base_url=f"{url}/v1", api_key=KEY), list[Any]()
    tools: Any = [{"type": "function", **each} for each in described("parameters")]
    items.append({"role": "user", "content": TASK})
    for _ in range(MAX_TURNS):
        reply: Any = client.responses.create(model=MODEL, input=items, tools=tools)
        usage = reply.usage
        report(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)
        if not (calls := [item for item in reply.output if item.type == "function_call"]):
            break
        items += reply.output
        for call in calls:
            result = FUNCTIONS[call.name](**json.loads(call.arguments))
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )
    return str(reply.output_text)


def anthropic_messages(url: str) -> str:
    from anthropic import Anthropic

    client, messages = Anthropic(base_url=url, api_key=KEY), list[Any]()
    messages.append({"role": "user", "content": TASK})
    for _ in range(MAX_TURNS):
        reply: Any = client.messages.create(
            model=MODEL, messages=messages, tools=described("input_schema"), max_tokens=2048
        )
        cached = reply.usage.cache_read_input_tokens
        report(reply.usage.input_tokens + cached, cached, reply.usage.output_tokens)
        if not (calls := [block for block in reply.content if block.type == "tool_use"]):
            break
        results = [
            {"type": "tool_result", "tool_use_id": c.id, "content": FUNCTIONS[c.name](**c.input)}
            for c in calls
        ]
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": results})
    return "".join(block.text for block in reply.content if block.type == "text")


def langchain(url: str) -> str:
    os.environ["LANGSMITH_TRACING"] = "false"
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key=KEY)
    agent = create_agent(model, list(FUNCTIONS.values()))
    state = agent.invoke({"messages": [TASK]}, {"recursion_limit": 2 * MAX_TURNS})
    return str(state["messages"][-1].content)


def pydantic_ai(url: str) -> str:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))
    return str(Agent(model, tools=list(FUNCTIONS.values())).run_sync(TASK).output)


def openai_agents(url: str) -> str:
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY)
    agents.set_default_openai_client(client, use_for_tracing=False)
    agent = agents.Agent(name="Helper", tools=list(map(agents.function_tool, FUNCTIONS.values())))
    return str(agents.Runner.run_sync(agent, TASK, max_turns=MAX_TURNS).final_output)


CLIENTS: dict[str, Callable[[str], str]] = {
    client.__name__: client
    for client in (
        *(openai_chat, openai_responses, anthropic_messages),
        *(langchain, pydantic_ai, openai_agents),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--client", action="append", choices=CLIENTS, help="by default, all")
    args = parser.parse_args()
    results = []
    for name in args.client or CLIENTS:
        called.clear()
        start = time.perf_counter()
        answer = CLIENTS[name](f"http://127.0.0.1:{args.port}")
        results.append("Rotterdam" in answer)
        verdict, seconds = "done" if results[-1] else "FAILED", time.perf_counter() - start
        print(f"{name}: {verdict} in {seconds:.0f} s, calls {called}: {answer!a:.200}", flush=True)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
