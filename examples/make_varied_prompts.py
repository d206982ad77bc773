"""Print distinct prompts for `forerun train`, as JSON lines: many tasks, on many subjects.

    python examples/make_varied_prompts.py --count 1500 > varied.jsonl

They are filled in from the model-written templates below. Use them when you have no prompts of
your own, and want a drafter for general use.
"""

import argparse
import json
import random

MAX_COUNT = 10_000

SUBJECTS = """volcanoes, inflation, the Roman Empire, vaccines, photosynthesis, remote work, jazz,
black holes, electric cars, the printing press, sleep, coral reefs, chess, democracy, solar power,
machine learning, the French Revolution, bees, public transport, meditation, earthquakes, Buddhism,
the stock market, antibiotics, climate change, the internet, ancient Egypt, evolution, recycling,
cybersecurity, the Cold War, nutrition, quantum physics, Shakespeare, gardening, social media,
the immune system, space travel, taxes, photography, rainforests, copyright, marathon running,
the Silk Road, databases, online learning, architecture, migration, football, genetics, Japan,
small businesses, the human brain, elections, cooking, oceans, privacy, Impressionism, Brazil,
housing costs, robots, language learning, the Moon, friendship, probability, cinema, deserts"""
PEOPLE = """a teacher, a nurse, an old sailor, a detective, a child, a software engineer, a farmer,
an astronaut, a chef, a student, a musician, a journalist, a manager, a scientist, a shopkeeper"""
PLACES = """a mountain village, Paris, a space station, a library, a small island, New York, Kenya,
a hospital, a night train, Italy, a forest, a museum, India, an airport, a school, Mexico"""
GOALS = """save money, learn to swim, prepare for an interview, write a CV, plan a wedding, buy a
used car, lose weight, study for exams, start a blog, train a puppy, fix a slow computer, bake a
cake, give a speech, ask for a raise, move house, reduce stress, paint a room, lead a meeting"""
LANGUAGES = "Python, Python, Python, JavaScript, Java, C++, Go, Rust"
PROGRAMS = """reverses a string, checks whether a number is prime, sorts a list, counts the words in
a file, finds the largest element of an array, removes duplicates, parses a date, multiplies two
matrices, computes a factorial, does a binary search, walks a tree, validates an email address,
reads a CSV file, flattens a nested list, computes a moving average, converts temperatures,
implements a stack, finds the shortest path in a graph, shuffles cards, retries a failed request"""
THINGS = "apples, books, tickets, stamps, eggs, pencils, bottles, chairs, cookies, plants"

TEMPLATES = {
    "explaining": [
        "Explain {subject} to {person}.",
        "What should {person} know about {subject}?",
        "How are {subject} and {other} related?",
        "Give {small} facts about {subject}.",
        "Compare {subject} with {other}.",
        "Summarize the main debates about {subject} in {small} sentences.",
    ],
    "writing": [
        "Write a story about {person} in {place}.",
        "Write an email to {person} about {subject}.",
        "Write a blog post about {subject} for {person}.",
        "Write a news report from {place} on {subject}.",
        "Write a dialogue in which {person} talks about {subject}.",
        "Describe a day in {place}, as {person} would.",
    ],
    "advice": [
        "I am {person}. What is the best way to {goal}?",
        "List {small} mistakes that people make when they {goal}.",
        "Make a plan of {small} weeks for {person} who wants to {goal}.",
    ],
    "code": [
        "Write a {language} function that {program}.",
        "Show a {language} program that {program}, and explain how it works.",
        "Write tests for a {language} function that {program}.",
    ],
    "maths": [
        "If {person} has {large} {things} and sells {small} a day, how many are left in a week?",
        "{small} {things} cost ${large}. How much do {medium} cost? Explain your reasoning.",
        "A box holds {medium} {things}. How many are in {small} boxes, if {small} are missing?",
        "What is {medium}% of {large}? Show your work.",
        "Find x if {small}x + {medium} = {large}.",
    ],
}


def make_prompt(rng: random.Random) -> tuple[str, str]:
    def pick(choices: str) -> str:
        return " ".join(rng.choice(choices.split(",")).split())

    task = rng.choice([task for task, templates in TEMPLATES.items() for _ in templates])
    return task, rng.choice(TEMPLATES[task]).format(
        subject=pick(SUBJECTS),
        other=pick(SUBJECTS),
        person=pick(PEOPLE),
        place=pick(PLACES),
        goal=pick(GOALS),
        language=pick(LANGUAGES),
        program=pick(PROGRAMS),
        things=pick(THINGS),
        small=rng.randint(2, 9),
        medium=rng.randint(10, 60),
        large=rng.randint(70, 900),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Print varied prompts as JSON lines.")
    parser.add_argument("--count", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 1 <= args.count <= MAX_COUNT:
        parser.error(f"--count must be from 1 to {MAX_COUNT}")
    rng = random.Random(args.seed)
    tasks: dict[str, str] = {}
    while len(tasks) < args.count:
        task, prompt = make_prompt(rng)
        tasks[prompt] = task
    for prompt, task in tasks.items():
        print(json.dumps({"task": task, "prompt": prompt}))


if __name__ == "__main__":
    main()
