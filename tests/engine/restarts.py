"""Engines that start anew, and so have only the disk to go on from."""

import forerun
from tests.drafting import finish, outcome
from tests.engine.test_forgetting import LONG, user

# The log-probabilities show a cache that is wrong by a single bit.
OPTIONS = LONG | {"max_tokens": 24, "logprobs": 0}
RULES = {"role": "system", "content": "".join(f"Rule {n}: name a river. " for n in range(30))}


def ask(question, rules=RULES):
    return [rules, user(question)]


def after_restart(folder, prompt, options=None, **settings):
    """The ending from a new engine, once that has closed."""
    with forerun.load(folder, **{"draft": "none", "threads": 1} | settings) as engine:
        return finish(engine, prompt, **OPTIONS | (options or {}))


def checked(folder, prompt, options=None, **settings):
    """The same, checked against a cold and plain reply."""
    ending = after_restart(folder, prompt, options, **settings)
    cold = after_restart(
        folder, prompt, options, **settings | {"draft": "none", "share_prefixes": False}
    )
    assert not cold.reply.stats.cached_tokens
    assert outcome(ending.reply) == outcome(cold.reply)
    return ending


def cached(folder, prompt, options=None, **settings):
    return checked(folder, prompt, options, **settings).reply.stats.cached_tokens


def total(vault):
    return sum(file.size for file in vault.files())
