"""The chat page, in a real Chromium against real servers."""

import os
import re
import shutil

import pytest

from tests.chat import agent as script
from tests.server.harness import SLOW, serve_tuned, user
from tests.tiny import make_checkpoint

NAMES = (
    *("chromium", "chromium-browser", "google-chrome"),
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not CHROMIUM and not os.environ.get("FORERUN_NO_SKIP"), reason="needs Chromium or Chrome"
    ),
]


def expect(locator):
    from playwright import sync_api  # slow to import, so not while tests are collected

    sync_api.expect.set_options(timeout=60_000)
    return sync_api.expect(locator)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    assert CHROMIUM
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--no-proxy-server"])


@pytest.fixture
def visit(browser):
    """Afterwards, no script may have failed, and nothing may have come from elsewhere."""
    page, origins, faults = browser.new_page(), set(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))

    def visit(server, path="/", key=None):
        page.goto(f"http://127.0.0.1:{server.port}{path}")
        if key:
            type_in(page, "#key", key)
            expect(page.locator("#message")).to_be_focused()
        return page

    yield visit
    page.close()
    assert not faults and len(origins) == 1


def type_in(page, selector, text):
    page.locator(selector).fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    """The finished reply."""
    earlier = page.locator(".reply").count()
    type_in(page, "#message", text)
    return page.locator(".reply[aria-busy=false]").nth(earlier)


def test_a_reply_has_the_apis_text_with_each_tokens_origin(visit, server):
    page = visit(server)
    for text in "雨です", "Hello":
        page.get_by_role("button", name="New chat").click()
        reply = ask(page, text)
        (choice,) = server.chat(user(text), max_tokens=None).choices
        assert reply.locator(".content").text_content() == choice.message.content
        figures = rf"^{choice.stats['completion_tokens']}\stokens.*tokens/s.*tokens\sa\spass"
        expect(reply.locator(".figures")).to_have_text(re.compile(figures))
        counts = re.findall(r"\d+", reply.locator(".origins").text_content())
        assert sum(map(int, counts)) == choice.stats["completion_tokens"]
    strokes = [
        reply.locator(f".content .{kind}").first.evaluate(
            "e => getComputedStyle(e).textDecorationStyle"
        )
        for kind in ("drafted", "corrected")
    ]
    assert strokes[0] != strokes[1]  # so colour is not all that tells them apart


def test_a_wrong_key_is_named_and_the_right_one_opens_the_chat(visit, agent_server):
    page = visit(agent_server, "/v1")  # the address that clients are given
    expect(page.get_by_role("alert")).to_have_text("This server asks for an API key.")
    for wrong in "open", "ごま":
        type_in(page, "#key", wrong)
        expect(page.get_by_role("alert")).to_contain_text("That key is wrong")
        expect(page.locator("#message")).to_be_hidden()
    type_in(page, "#key", "sesame")
    reply = ask(page, script.FACT)
    expect(reply.locator(".content")).to_have_text(script.JSON_ANSWER)
    expect(reply.locator(".reasoning")).to_be_hidden()
    reply.locator("summary").press("Enter")
    expect(reply.locator(".reasoning")).to_be_visible()
    expect(reply.locator(".reasoning")).to_have_text(script.THOUGHT)

    with page.expect_request("**/page/reply") as sent:
        type_in(page, "#message", script.MUSE)
    contents = [message["content"] for message in sent.value.post_data_json["messages"]]
    assert contents == [script.FACT, script.JSON_ANSWER, script.MUSE]


def test_markup_in_a_message_and_in_a_reply_stays_text(visit, agent_server):
    page = visit(agent_server, key="sesame")
    message = f"<img src=x onerror=alert(1)> {script.CODE}"
    assert ask(page, message).locator(".content").text_content() == script.MARKUP
    expect(page.locator(".question")).to_have_text(message)
    assert page.locator("main script, main img, .content :not(span)").count() == 0


def test_the_comparison_runs_cold_by_keyboard_and_fits_a_phone(visit, server):
    page = visit(server)
    page.set_viewport_size({"width": 320, "height": 568})
    server.text(user("Compare this"))  # which leaves a prefix that must not be used
    before = server.metrics()
    page.locator("#message").fill("Compare this")
    for key in "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    verdict = r"Same text\. Plain took [\d.]+ s, and speculative [\d.]+ s"
    expect(page.locator(".verdict")).to_have_text(re.compile(verdict))
    plain, drafted = page.locator(".reply").all()
    assert plain.locator(".content").text_content() == drafted.locator(".content").text_content()
    assert plain.locator(".drafted").count() == 0 < drafted.locator(".drafted").count()
    assert server.metrics()["cached_tokens_total"] == before["cached_tokens_total"]
    expect(page.locator("#message")).to_be_focused()
    assert page.evaluate("[document.body, log].every(e => e.scrollWidth <= e.clientWidth)")


def test_a_reply_streams_until_it_is_stopped(visit, tmp_path):
    endless = make_checkpoint(tmp_path / "model", max_position_embeddings=32768)
    with serve_tuned(tmp_path, model=endless, **SLOW) as slow:
        page = visit(slow)
        for stop in page.locator("#stop").click, lambda: page.keyboard.press("Escape"):
            type_in(page, "#message", "Go on")
            reply = page.locator(".reply[aria-busy=true]")
            expect(reply.locator(".figures")).to_contain_text("pass")
            expect(reply.locator(".content")).not_to_have_text(
                reply.locator(".content").inner_text()
            )
            stop()
            expect(page.locator(".figures").last).to_contain_text("stopped")
            slow.wait_for_load(0)
        assert slow.metrics()["replies_total:cancelled"] == 2
    type_in(page, "#message", "Still there?")
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(page.locator("#message")).to_have_value("Still there?")


def test_the_enter_that_picks_a_kanji_does_not_send_and_a_refusal_keeps_the_text(visit, server):
    page = visit(server)
    expect(page.locator("#model")).not_to_be_empty()
    session = page.context.new_cdp_session(page)
    session.send(
        "Input.imeSetComposition", {"text": "あめ", "selectionStart": 2, "selectionEnd": 2}
    )
    session.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    session.send("Input.insertText", {"text": "雨"})
    page.keyboard.press("Shift+Enter")
    expect(page.locator("#message")).to_have_value("雨\n")
    assert page.locator(".turn").count() == 0

    type_in(page, "#message", "x" * 600)
    expect(page.get_by_role("alert")).to_contain_text("context of 512 tokens")
    expect(page.locator("#message")).to_have_value("x" * 600)
