"""What one client can learn of another's prompt from the tokens that were reused."""

import pytest

import forerun
from tests.cases import slow_but
from tests.engine.test_forgetting import make_chat_model
from tests.server.harness import CHAT, Endpoint, serve, user

SECRET = "The code of the gate is 739104"


def cached(endpoint, messages, **fields):
    return endpoint.chat(messages, max_tokens=1, **fields).usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("family", slow_but(["llama"], ["llama", "qwen3_5_text", "gpt_oss"]))
def test_a_right_digit_looks_like_a_wrong_one(tmp_path, family, raw):
    """Each guess is sent twice, since the first could leave a state that the second finds."""
    lead = "x" * 130

    def seen(engine, guess):
        engine._runtime.forget()
        engine.generate(lead + SECRET + ". Keep it safe.", raw=raw, max_tokens=4)
        prompts = [lead + guess + ending for ending in ("", "!" * 50, "?" * 50)]
        return [engine.generate(p, raw=raw, max_tokens=1).stats.cached_tokens for p in prompts]

    with forerun.load(make_chat_model(tmp_path, family), draft="none", threads=1) as engine:
        for length in range(len(SECRET) - 5, len(SECRET) + 1):
            right = seen(engine, SECRET[:length])
            assert right == seen(engine, SECRET[: length - 1] + "x") and max(right) >= 128


def test_a_guess_that_was_left_waiting_does_not_show_that_it_was_extended(tiny_target):
    with forerun.load(tiny_target, draft="none", threads=1) as engine:
        guesses = [SECRET[:-6] + digit for digit in "67"]
        for prompt in *guesses, SECRET:
            engine.generate(prompt, raw=True, max_tokens=1)
        wrong, right = (engine.generate(p + "!", raw=True, max_tokens=1).stats for p in guesses)
    assert wrong.cached_tokens == right.cached_tokens == len(guesses[0])


def test_whole_messages_and_prompts_are_reused(server):
    system = {"role": "system", "content": "Speak of locks."}
    first = server.chat([system, *user(SECRET)], max_tokens=1).usage.prompt_tokens
    assert cached(server, [system, *user(SECRET)]) == first - 1
    assert cached(server, [system, *user("The code")]) == len("<system\nSpeak of locks.>")


@pytest.mark.parametrize("field", ["user", "cache_salt", "safety_identifier"])
def test_clients_that_name_themselves_share_nothing(server, field):
    messages = user(f"{field}: {SECRET}")
    found = [cached(server, messages, extra_body={field: name}) for name in ("a", "b", None, "a")]
    assert list(map(bool, found)) == [False, False, False, True]
    headers = server.fetch("POST", CHAT, {"messages": messages, "max_tokens": 1, field: "a"})[1]
    assert "X-Forerun-Warning" not in headers


def test_clients_with_other_keys_share_nothing_on_any_route(server):
    one, two = (Endpoint(server.port, key) for key in ("one", "two"))
    assert [bool(cached(each, user(SECRET))) for each in (one, two, one)] == [False, False, True]
    for each, shares in (one, True), (Endpoint(server.port, "three"), False):
        reply = each.anthropic.messages.create(model="any", messages=user(SECRET), max_tokens=1)
        assert bool(reply.usage.cache_read_input_tokens) == shares


def test_fields_that_change_with_each_conversation_do_not_separate(server):
    for number, name in enumerate("ab"):
        fields = {"prompt_cache_key": name, "metadata": {"conversation": name}}
        assert bool(cached(server, user(SECRET * 2), user="agent", **fields)) == bool(number)


def test_after_a_restart_each_client_gets_only_its_own_prompts_back(tmp_path, chat_model, vault):
    messages = user(SECRET * 12)
    with serve(tmp_path, chat_model) as server:
        assert server.fetch("POST", "/page/reply", {"messages": messages, "cold": True})[0] == 200
        assert not vault.folder.exists()
        cached(server, messages, user="a")
        server.process.terminate()
        server.process.wait(60)
    with serve(tmp_path, chat_model) as server:
        assert not cached(Endpoint(server.port, "another"), messages, user="a")
        found = [cached(server, messages, user=name) for name in "ba"]
    assert found[0] == 0 and found[1] > len(SECRET) * 12
