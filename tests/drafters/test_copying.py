"""The drafters that copy from some text: lookup and prediction."""

from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.drafters.interface import Context
from forerun.drafters.lookup import LookupDrafter
from forerun.drafters.prediction import PredictionDrafter
from forerun.drafters.suffixes import Match, SuffixAutomaton

texts = st.text("abc", min_size=1, max_size=40).map(str.encode)


def longest_suffix(of, within):
    return max(n for n in range(len(of) + 1) if of[len(of) - n :] in within)


@settings(derandomize=True, deadline=None)
@given(texts)
def test_the_repeat_is_the_longest_and_really_occurs(text):
    automaton = SuffixAutomaton()
    for size, token in enumerate(text, 1):
        automaton.append(token)
        match = automaton.repeat()
        assert match.length == longest_suffix(text[:size], text[: size - 1])
        assert automaton.end(match) < size
        assert text[: automaton.end(match)].endswith(text[size - match.length : size])


@settings(derandomize=True, deadline=None)
@given(texts, texts, texts)
def test_a_match_stays_true_while_the_text_grows(text, later, other):
    automaton, match = SuffixAutomaton(), Match()
    for token in text:
        automaton.append(token)
    for i, token in enumerate(other):
        if i < len(later):
            automaton.append(later[i])
        match = automaton.extend(match, token)
        found = bytes(automaton.tokens[: automaton.end(match)])
        assert found.endswith(other[i + 1 - match.length : i + 1])
        assert match.length >= longest_suffix(other[: i + 1], text)


def start(drafter, prompt, reply=b"", prediction=b""):
    context = Context(list(prompt + reply), len(prompt), None, list(prediction))
    return drafter.open(context)


def guess(state, depth=5):
    return bytes(state.continuation(depth)[0])


def test_lookup_prefers_the_longest_match_and_continues_cycles():
    lookup = LookupDrafter()
    assert guess(start(lookup, b"the cat sat; a cat ran; the cat")) == b" sat;"
    assert guess(start(lookup, b"x", b"abab")) == b"ababa"
    assert guess(start(lookup, b"abc")) == b""


def test_lookup_remembers_replies_within_its_bound_but_never_prompts():
    lookup = LookupDrafter(history_tokens=20)
    start(lookup, b"PRIVATE", b"hello").close()
    assert guess(start(lookup, b"he")) == b"llo"
    assert guess(start(lookup, b"PR")) == b""
    for _ in range(2):
        start(lookup, b"?", b"0123456789" * 2).close()
    assert guess(start(lookup, b"he")) == b""
    assert guess(start(lookup, b"23")) == b"45678"
    lookup.forget()
    assert guess(start(lookup, b"23")) == b""


def test_lookup_can_be_told_to_remember_nothing():
    lookup = LookupDrafter(history_tokens=0)
    start(lookup, b"?", b"hello").close()
    assert guess(start(lookup, b"he")) == b""


def test_a_prediction_realigns_after_each_kind_of_edit():
    prediction = b"first line\nsecond = 1\nthird row\nsecond = 2\nthe end"
    for reply, expected in [
        (b"", b"first"),
        (b"Sure!\nfir", b"st li"),
        (b"first line\nsecond = 7\n", b"third"),
        (b"first line\nNEW\nsec", b"ond ="),
        (b"first line\nthi", b"rd ro"),
        (b"first line\nsecond = 1\nthird row\nX = ", b"2\nthe"),
        (prediction, b""),
    ]:
        drafter = PredictionDrafter()
        assert guess(start(drafter, b"?", reply, prediction)) == expected
