"""A real Ray cluster, started as the docs say. `test_ray.py` runs this inside a namespace."""

import secrets
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import openai
import psutil
import pytest
import yaml

from tests.server.harness import (
    CHAT,
    ENDLESS,
    HELLO,
    LONG,
    ROOT,
    SLOW,
    Endpoint,
    environment,
    serve,
    streamed_text,
    wait_until,
)

KEY = "sesame"
RAY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # for this cluster alone
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # one node, at 127.0.0.1, with no look-up
}


@pytest.fixture(scope="module")
def cluster(long_model, tmp_path_factory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through test_ray.py"
    folder = tmp_path_factory.mktemp("ray")
    config = yaml.safe_load((ROOT / "examples" / "ray-serve.yaml").read_text())
    (application,) = config["applications"]
    application["args"] = {"model": str(long_model), **SLOW, "alias": "tiny", "max-tokens": 40}
    application["args"]["gamma"] = "1"  # `serve run` passes its KEY=VALUE arguments as strings
    application["deployments"][0]["ray_actor_options"]["num_cpus"] = 1
    (folder / "serve.yaml").write_text(yaml.safe_dump(config))

    def run(program, *arguments, **variables):
        with (folder / "ray.log").open("a") as log:
            done = subprocess.run(
                [Path(sys.executable).with_name(program), *arguments],
                env=environment(**RAY_VARIABLES, **variables),
                stdout=log,
                stderr=log,
            )
        assert done.returncode == 0, (folder / "ray.log").read_text()

    # Not under tmp_path, which is too long for Ray's socket names.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as state:
        run(
            *("ray", "start", "--head", "--node-ip-address=127.0.0.1", "--port=6379"),
            *("--include-dashboard=false", "--disable-usage-stats", "--num-cpus=2"),
            *("--object-store-memory=100000000", f"--temp-dir={state}"),
            FORERUN_API_KEY=KEY,
        )
        run(
            *("serve", "run", "--address=127.0.0.1:6379", "--non-blocking", folder / "serve.yaml"),
        )
        endpoint = Endpoint(config["http_options"]["port"], KEY)
        endpoint.state = Path(state)
        try:
            wait_until(lambda: len(replicas(endpoint)) == 2, 180)
        finally:  # shown if the deployment fails
            for log in Path(state).glob("session_latest/logs/serve/controller_*"):
                print(log.read_text()[-4000:])
        yield endpoint


def replicas(cluster):
    """An endpoint pinned to each replica that answers, by the time at which it made its metrics."""
    found = {}
    for session in range(24):
        pinned = Endpoint(cluster.port, KEY, {"x-session-id": f"session-{session}"})
        try:
            found.setdefault(pinned.metrics()["drafts_created"], pinned)
        except (OSError, AssertionError):
            break
        if len(found) == 2:
            break
    return found


def test_seeded_text_is_that_of_forerun_serve_and_both_replicas_work(cluster, long_model, tmp_path):
    def text(endpoint, seed):
        fields = {"temperature": 1, "seed": seed, "max_tokens": 4}
        if seed % 2:
            return streamed_text(endpoint.chat(stream=True, **fields))
        return endpoint.text(**fields)

    with serve(tmp_path, long_model, "--draft", "none") as alone:
        expected = [text(alone, seed) for seed in range(32)]
    with ThreadPoolExecutor(4) as clients:
        assert list(clients.map(text, [cluster] * 32, range(32))) == expected
    assert len(set(expected)) > 16
    work = [replica.metrics()["completion_tokens_total"] for replica in replicas(cluster).values()]
    assert len(work) == 2 and min(work) > 0


def test_a_replica_takes_its_threads_from_its_reservation(cluster):
    logs = (cluster.state / "session_latest" / "logs" / "serve").glob("replica_*")
    assert [" 1 thread" in log.read_text() for log in logs] == [True, True]


def test_a_conversation_keeps_its_prefix(cluster):
    for conversation in range(6):
        pinned = Endpoint(cluster.port, KEY, {"x-session-id": f"talk-{conversation}"})
        messages = [{"role": "user", "content": f"{conversation} is where we begin. " * 8}]
        first = pinned.chat(messages, max_tokens=2)
        second = pinned.chat([*messages, first.choices[0].message, *HELLO], max_tokens=2)
        assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens / 2


def test_each_api_calls_a_tool_and_the_defaults_hold(cluster):
    function = {"name": "f", "parameters": {"type": "object", "properties": {}}}
    usual = {"model": "any", "extra_body": {"logit_bias": dict.fromkeys(b" \t\n", -100)}}
    chat = cluster.client.chat.completions.create(
        messages=HELLO,
        tools=[{"type": "function", "function": function}],
        tool_choice="required",
        parallel_tool_calls=False,
        max_tokens=99,
        **usual,
    )
    with cluster.client.responses.stream(
        input="Hello",
        tools=[{"type": "function", **function}],
        tool_choice="required",
        parallel_tool_calls=False,
        max_output_tokens=99,
        **usual,
    ) as stream:
        response = stream.get_final_response()
    with cluster.anthropic.messages.stream(
        messages=HELLO,
        tools=[{"name": "f", "input_schema": function["parameters"]}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        max_tokens=99,
        **usual,
    ) as stream:
        message = stream.get_final_message()
    calls = chat.choices[0].message.tool_calls[0].function, response.output[0], message.content[0]
    assert [call.name for call in calls] == ["f"] * 3
    endless = cluster.chat(max_tokens=None, **ENDLESS)
    assert (endless.model, endless.usage.completion_tokens) == ("tiny", 40)


def test_the_key_and_the_limits_hold(cluster):
    with pytest.raises(openai.AuthenticationError):
        Endpoint(cluster.port, "wrong").chat()
    with pytest.raises(openai.BadRequestError, match="limit of 16"):
        cluster.chat(n=17)
    assert cluster.fetch("POST", CHAT, b" " * 5 * 2**20)[0] == 413
    assert Endpoint(cluster.port).fetch("GET", "/health")[0] == 200

    replica = next(iter(replicas(cluster).values()))
    held = [replica.chat(stream=True, n=16, **LONG) for _ in range(16)]
    with pytest.raises(openai.RateLimitError):
        replica.chat()
    for stream in held:
        stream.close()
    replica.wait_for_load(0)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_work(cluster, stream):
    for replica in replicas(cluster).values():
        with closing(replica.send("POST", CHAT, {**LONG, "stream": stream})):
            replica.wait_for_load(1)
        replica.wait_for_load(0)


def test_a_killed_replica_fails_what_it_held_and_comes_back(cluster):
    def fails(request):
        error = request.exception(60)
        assert "Timeout" not in type(error).__name__
        return error is not None

    def whole(replica):
        return replica.chat(**fields).choices[0].finish_reason

    def streamed(replica):
        return list(replica.chat(stream=True, **fields))[-1].choices[0].finish_reason

    before, expected = replicas(cluster), cluster.text()
    fields = {"max_tokens": 200, **ENDLESS}
    processes = [
        process
        for process in psutil.process_iter(["cmdline"])  # only ours, in this PID namespace
        if "ServeReplica" in " ".join(process.info["cmdline"] or ())
    ]
    assert len(processes) == 2
    with ThreadPoolExecutor(4) as clients:
        held = {
            key: [clients.submit(ask, replica) for ask in (whole, streamed)]
            for key, replica in before.items()
        }
        for replica in before.values():
            replica.wait_for_load(2)
        processes[0].kill()
        survivor, victim = sorted(held, key=lambda key: fails(held[key][0]))
        assert all(map(fails, held[victim]))
        assert [request.result() for request in held[survivor]] == ["length"] * 2
    assert [endpoint.text() for endpoint in (before[victim], cluster) * 4] == [expected] * 8
    wait_until(lambda: len(replicas(cluster).keys() - {victim}) == 2, 180)
    assert [replica.text() for replica in replicas(cluster).values()] == [expected] * 2
