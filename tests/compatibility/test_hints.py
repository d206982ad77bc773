"""A draft with version 1 of the hints still guesses. Never change its files.

`train distill` made it for the target of 0.1.0, from a random model with another tokenizer.
"""

from pathlib import Path

from safetensors.numpy import load_file

import forerun

STORED = Path(__file__).parent


def test_it_saves_the_passes_that_it_did():
    replies = [load_file(path) for path in STORED.glob("0.1.0/replies/*/*")]
    with forerun.load(STORED / "0.1.0/target", draft=STORED / "hinted", gamma=2) as engine:
        results = [engine.generate(reply["prompt"].tolist(), max_tokens=12) for reply in replies]
    assert [result.token_ids for result in results] == [r["reply"].tolist() for r in replies]
    # It took 95 when it was made, and 100 without the target's state. Plain decoding takes 132.
    assert 0 < sum(result.stats.target_passes for result in results) <= 97
