"""Engines in other processes that use one vault: `stress MODEL share SEED` or `MODEL kill COUNT`.

It prints how many replies were restored, cold and wrong.
"""

import io
import json
import os
import random
import signal
import sys
import time
from collections import Counter

import forerun
from forerun.engine import vault
from tests.drafting import outcome
from tests.engine.restarts import OPTIONS, after_restart
from tests.native import random_tokens

TEXTS = [random_tokens(300) + random_tokens(500, seed=seed) for seed in range(1, 13)]
SHORT = {"max_tokens": 2}


class SlowFile(io.FileIO):
    def write(self, data):
        for half in data[: len(data) // 2], data[len(data) // 2 :]:
            super().write(half)
            time.sleep(0.001)


def check(folder, index, expected, counts):
    reply = after_restart(folder, TEXTS[index], SHORT).reply
    counts["wrong"] += outcome(reply) != expected[index]
    counts["restored" if reply.stats.cached_tokens > 300 else "cold"] += 1


def share(folder, seed, expected, counts):
    choices = random.Random(seed)
    for _ in range(15):
        index = choices.randrange(len(TEXTS))
        check(folder, index, expected, counts)
        check(folder, index, expected, counts)


def kill(folder, count, expected, counts):
    """The killed engine has a slow disk, so that many kills come in the middle of a write."""
    choices, partial = random.Random(0), vault.find_vault().folder / "partial"
    for _ in range(count):
        index, (heard, told) = choices.randrange(len(TEXTS)), os.pipe()
        if not (child := os.fork()):
            vault.open = SlowFile
            engine = forerun.load(folder, draft="none", threads=1)
            for step in range(1000):
                engine.generate(TEXTS[(index + step) % len(TEXTS)], **OPTIONS | SHORT)
                os.write(told, b".")
        os.close(told)
        assert os.read(heard, 1)
        time.sleep(choices.uniform(0, 0.1))
        os.kill(child, signal.SIGKILL)
        counts["kills"] += os.waitpid(child, 0)[1] == signal.SIGKILL
        counts["cut short"] += partial.exists()
        os.close(heard)
        check(folder, index, expected, counts)


def main(folder, mode, number):
    cold = (after_restart(folder, text, SHORT, share_prefixes=False) for text in TEXTS)
    expected, counts = [outcome(ending.reply) for ending in cold], Counter()
    {"share": share, "kill": kill}[mode](folder, int(number), expected, counts)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
