"""Cases of a test, of which the default run takes only a few."""

import pytest


def slow_but(quick, cases):
    """The `cases` for `parametrize`. Those that are not among `quick` are marked slow."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]


def slow_after(count, cases):
    """The same, where the first `count` are the quick ones."""
    cases = list(cases)
    return slow_but(cases[:count], cases)


def slow(*cases):
    """More cases, of which none is quick."""
    return slow_but([], cases)
