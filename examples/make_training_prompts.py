"""Print distinct prompts for `forerun train`, as JSON lines: an online shop's customer support.

    python examples/make_training_prompts.py --count 2000 > support.jsonl

They are filled in from the model-written templates below, so they are more alike than real
traffic, and a drafter gains more on them than it would on real traffic.
"""

import argparse
import json
import random

MAX_COUNT = 100_000

NAMES = """Aisha Ben Carlos Dana Elif Farid Grace Hiro Ines Jamal Kira Liam Mei Noor Olga Pedro
Quinn Rosa Sven Tara Uma Victor Wen Ximena Yusuf Zoe""".split()  # noqa: SIM905

PRODUCTS = [
    *("air fryer", "baby monitor", "backpack", "bike helmet", "blender", "bookshelf", "camera"),
    *("camping stove", "car seat", "coffee grinder", "cordless drill", "desk lamp", "dog bed"),
    *("e-reader", "electric kettle", "fitness tracker", "frying pan", "garden hose", "guitar"),
    *("hair dryer", "headset", "keyboard", "laptop", "lawn mower", "mattress", "microwave"),
    *("monitor", "office chair", "phone charger", "printer", "projector", "rain jacket"),
    *("rice cooker", "robot vacuum", "router", "sewing machine", "sleeping bag", "smart watch"),
    *("sofa", "speaker", "standing desk", "stroller", "suitcase", "tablet", "telescope", "tent"),
    *("toaster", "treadmill", "water filter", "webcam", "winter coat", "yoga mat"),
]

MESSAGES = [
    "My {product} was due {days} days ago and still hasn't come.",
    "Tracking for order {order} has not moved since {weekday}.",
    "The courier says my {product} was delivered, but it isn't here.",
    "My {product} was left out in the rain and the box is soaked.",
    "The {product} arrived with a crack down one side.",
    "I ordered the {product} and you sent the {other}.",
    "I asked for the {product} in {colour} and got a different colour.",
    "Some parts are missing from my {product}.",
    "The {product} broke after only {days} days.",
    "My new {product} has clearly been used before.",
    "The {product} is much smaller than it looked in the photos.",
    "There is a strong chemical smell coming from the {product}.",
    "I was charged ${price} twice for one {product}.",
    "I sent the {product} back {days} days ago and have had no refund.",
    "My refund for order {order} is ${days} short.",
    "There is a ${price} charge from you that I don't recognise.",
    "My card keeps being declined when I try to buy the {product}.",
    "The code SAVE{days} didn't work at checkout.",
    "The {product} dropped by ${days} the day after I paid.",
    "Can I pay for the {product} in instalments?",
    "I need an invoice for order {order} in my company's name.",
    "Please cancel order {order}. I placed it by mistake.",
    "I have moved. Can order {order} go to my new address in {city}?",
    "Can I swap my {product} for the {other}?",
    "I got the {product} as a gift and want to return it without a receipt.",
    "Why do I have to pay ${days} to send back a faulty {product}?",
    "Is my {product} still under warranty after {days} months?",
    "When will the {colour} {product} be back in stock?",
    "Do you ship to {city}, and how long does it take?",
    "I need the {product} by {weekday}. Is that possible?",
    "Is there a discount if I buy {days} of the {product}?",
    "How should I clean and store my {product}?",
    "I can't follow the instructions that came with the {product}.",
    "I am locked out of my account and the reset email never comes.",
    "Someone else has placed an order on my account.",
    "Delete my account and all the data you hold on me.",
    "I unsubscribed on {weekday} and still get your emails.",
    "My membership renewed for ${price} without any warning.",
    "My {price} loyalty points have disappeared.",
    "The app crashes whenever I open my basket.",
    "Your driver was rude when he brought my {product}.",
    "I waited on the phone for {days} minutes and was cut off.",
    "I love my {product}, and it came {days} days early!",
]

ENDINGS = [
    *("", "", "", "", "What can you do?", "Please help.", "Who should I talk to?", "Thanks."),
    *("This is my third message.", "I'd like an answer today.", "Sorry to bother you."),
    "I have shopped with you for years.",
]

FRAMES = [
    'Write a support agent\'s reply to {name}: "{message}"',
    'A customer writes: "{message}" Answer on behalf of the shop.',
    'Draft an email answering this customer: "{message}"',
    "You work in customer support. Respond to this ticket from {name}.\n{message}",
    'Reply politely, as the store, to this chat message: "{message}"',
    '{name} told our online shop: "{message}" Write our response.',
    'Customer: "{message}"\nWrite a helpful reply that explains the next steps.',
    'What should our help desk say to this? "{message}"',
]

CITIES = ["Austin", "Berlin", "Cairo", "Dublin", "Lima", "Mumbai", "Osaka", "Perth", "Toronto"]
COLOURS = ["black", "blue", "green", "grey", "red", "white"]
WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]


def make_prompt(rng: random.Random) -> str:
    product, other = rng.sample(PRODUCTS, 2)
    message = rng.choice(MESSAGES).format(
        product=product,
        other=other,
        days=rng.randint(2, 30),
        price=rng.randint(35, 900),
        order=rng.randint(10_000, 99_999),
        city=rng.choice(CITIES),
        colour=rng.choice(COLOURS),
        weekday=rng.choice(WEEKDAYS),
    )
    message = f"{message} {rng.choice(ENDINGS)}".strip()
    return rng.choice(FRAMES).format(name=rng.choice(NAMES), message=message)


def main() -> None:
    parser = argparse.ArgumentParser(description="Print customer-support prompts as JSON lines.")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not 1 <= args.count <= MAX_COUNT:
        parser.error(f"--count must be from 1 to {MAX_COUNT}")
    rng = random.Random(args.seed)
    prompts: dict[str, None] = {}  # a set that keeps its order
    while len(prompts) < args.count:
        prompts[make_prompt(rng)] = None
    for prompt in prompts:
        print(json.dumps({"task": "support", "prompt": prompt}))


if __name__ == "__main__":
    main()
