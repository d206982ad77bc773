"""How the prompts begin that a model invents. The tasks and subjects are model-written."""

import random
from collections.abc import Sequence
from typing import NamedTuple

_SHORT, _MEDIUM, _LONG = 40, 80, 200  # tokens that the model may add to an opening
_ENGLISH_SHARE = 0.2
_TASKS = {
    _SHORT: (
        "I have a question about {subject}. Why",
        "I have a question about {subject}. How",
        "Quick question on {subject}: who",
        "Quick question on {subject}: when",
        "Quick question on {subject}: where",
        "Something about {subject} puzzles me. What",
        "As someone new to {subject}, I would like to know",
        "Thinking about {subject}, compare",
        "On the subject of {subject}, explain",
        "Give me a list of ideas to do with {subject}, for",
        "Write a short story that involves {subject}, in which",
        "Write a poem inspired by {subject}, about",
        "I need advice about {subject}. My",
        "Write an email that has to do with {subject}, to",
        "Write an article about {subject} that",
        "Make me a plan that involves {subject}, so that I can",
    ),
    _MEDIUM: (
        "",
        "Let's do a role-play about {subject}. You are",
        "Solve this word problem about {subject}:",
        "Here is an arithmetic problem from my homework, on {subject}:",
        "Here is a logic puzzle that involves {subject}:",
        "For a program about {subject}, write a Python function that",
        "For a program about {subject}, write {code} that",
        "Translate this {foreign} sentence about {subject} into English:\n\n",
        "Put this {foreign} remark on {subject} into English:\n\n",
        "Correct and improve this paragraph of mine about {subject}:\n\n",
    ),
    _LONG: (
        "Summarise this news report about {subject}:\n\n",
        "What are the main points of this text on {subject}?\n\n",
        "Answer my question from these notes on {subject}.\n\nQuestion:",
        "Extract the facts from this text on {subject} as {layout}:\n\n",
        "Explain this code, from a program about {subject}, and find any bug:\n\n```",
    ),
}
# For another language. This English line only steers, and is no part of the prompt.
_LEADS = (
    "Here is my question about {subject}, in {language}:\n\n",
    "Here is my request for advice about {subject}, in {language}:\n\n",
    "Here is my request for an explanation of {subject}, in {language}:\n\n",
    "Here is what I want you to write about {subject}, as an instruction in {language}:\n\n",
)
_SUBJECTS = (
    "astronomy, physics, chemistry, biology, medicine, nutrition, sleep, psychology, geology, the "
    "weather, climate, oceans, wildlife, pets, gardening, farming, cooking, restaurants, travel, "
    "cities, rivers, railways, cars, aviation, ancient history, medieval history, modern history, "
    "war, royalty, elections, government, law, crime, police, religion, philosophy, ethics, "
    "languages, novels, theatre, films, television, pop music, classical music, painting, "
    "architecture, photography, fashion, celebrities, football, basketball, athletics, fitness, "
    "board games, video games, school, university, parenting, friendship, weddings, holidays, "
    "careers, management, marketing, shopping, small businesses, banking, investing, taxes, "
    "economics, trade, housing, home repair, energy, engineering, robots, phones, the internet, "
    "computer security, databases, machine learning, statistics, geometry, algebra, hospitals, "
    "charities, accidents, festivals, inventions"
)
_CHOICES = {
    "subject": _SUBJECTS.split(", "),
    "code": ["JavaScript", "a SQL query", "a shell script", "C++ code", "a Java class", "Go code"],
    "foreign": ["French", "German", "Spanish", "Italian", "Portuguese"],
    "layout": ["JSON", "a table", "a bulleted list"],
}


class Opening(NamedTuple):
    text: str
    is_kept: bool  # as the start of the prompt
    max_tokens: int


def opening(chance: random.Random, languages: Sequence[str]) -> Opening:
    """Most are in one of `languages`, if any. The rest keep the draft good at English."""
    words = {name: chance.choice(choices) for name, choices in _CHOICES.items()}
    if languages and chance.random() > _ENGLISH_SHARE:
        lead = chance.choice(_LEADS).format(language=chance.choice(languages), **words)
        return Opening(lead, False, _SHORT)
    length, task = chance.choice([(n, task) for n, tasks in _TASKS.items() for task in tasks])
    return Opening(task.format(**words), True, length)
