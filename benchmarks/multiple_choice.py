"""Check that lm-evaluation-harness scores a task on the server as it does through transformers.

    pip install "lm_eval[api]"
    python benchmarks/multiple_choice.py [--model MODEL]

Both run in f32. The task is made here, from model-written templates, so nothing but the model is
downloaded. It exits with 1 if any choice's log-likelihood, or whether it was greedy, differs.
"""

import argparse
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import lm_eval
from race import Server

TOLERANCE = 5e-3  # of a sum of log-probabilities, each rounded in f32
RELATIONS = {
    "What is the capital of {}?": {
        **{"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"},
        **{"Iceland": "Reykjavík", "Colombia": "Bogotá", "Mongolia": "Ulaanbaatar"},
        **{"Australia": "Canberra", "Burkina Faso": "Ouagadougou", "Canada": "Ottawa"},
    },
    "What is the opposite of {}?": {
        **{"hot": "cold", "early": "late", "heavy": "light", "wet": "dry", "deep": "shallow"},
        **{"brave": "cowardly", "open": "shut", "rough": "smooth", "tame": "wild", "full": "empty"},
    },
    "How is '{}' written in Japanese?": {
        **{"rain": "雨", "cat": "猫", "thank you": "ありがとう", "mountain": "山", "book": "本"},
        **{"water": "水", "train": "電車", "tea": "お茶", "school": "学校", "fish": "魚"},
    },
}


def questions() -> Iterator[dict[str, Any]]:
    shuffler = random.Random(0)
    for template, answers in RELATIONS.items():
        for subject, answer in answers.items():
            choices = [answer, *shuffler.sample([a for a in answers.values() if a != answer], 3)]
            shuffler.shuffle(choices)
            yield {"text": template.format(subject), "choices": choices, "n": choices.index(answer)}


def score(data: Path, backend: str, **arguments: Any) -> tuple[float, list[tuple[float, bool]]]:
    """The accuracy, and for each choice its log-likelihood and whether it was greedy."""
    task = {
        "task": "choices",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(data.parent)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{text}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "n",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    run = lm_eval.simple_evaluate(backend, arguments, [task], batch_size=4, device="cpu")
    answers = [each for sample in run["samples"]["choices"] for each in sample["filtered_resps"]]
    return run["results"]["choices"]["acc,none"], answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    command = f"forerun serve --model {model} --dtype f32 --port {{port}}"
    with tempfile.TemporaryDirectory() as folder, closing(Server("forerun", command)) as server:
        data = Path(folder, "questions.jsonl")
        data.write_text("".join(json.dumps(question) + "\n" for question in questions()))
        server.wait()
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        accuracy, ours = score(data, "local-completions", model=model, base_url=url)
        expected, theirs = score(data, "hf", pretrained=model, dtype="float32")
    pairs = list(zip(ours, theirs, strict=True))
    worst = max(abs(a[0] - b[0]) for a, b in pairs)
    same = sum(a[1] == b[1] for a, b in pairs)
    print(f"accuracy: {accuracy:.3f} on the server, {expected:.3f} through transformers")
    print(f"{len(pairs)} choices: log-likelihoods within {worst:.1e}, {same} alike in being greedy")
    sys.exit(int(worst > TOLERANCE or same < len(pairs) or accuracy != expected))


if __name__ == "__main__":
    main()
