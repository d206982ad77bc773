"""The prompts that `forerun bench` uses unless it is given others. They are model-written."""

from forerun.requests.prompt_file import TaskPrompt

_FUNCTION = '''\
def summarise_orders(orders, minimum=0):
    """Return the total and the count of the paid orders of each customer."""
    res = {}
    for order in orders:
        if order["status"] != "paid" or order["amount"] < minimum:
            continue
        customer = order["customer"]
        if customer not in res:
            res[customer] = {"total": 0, "count": 0}
        res[customer]["total"] += order["amount"]
        res[customer]["count"] += 1
    return res
'''

_LETTER = (
    "Dear tenants, the water in the building will be turned of on Thursday between nine and noon "
    "while a plumber replace the main valve. Please fill a few bottles the night before, and do "
    "not run you're washing machine that morning. When the water comes back it may look cloudy "
    "for a minute or to; let the tap run until it is clear. If the work take longer than planned, "
    "we will put a notice beside the lift. We are sorry for the inconvenience and thank you for "
    "you patience."
)

_REPORT = (
    "The town library will stay open until nine on weekdays from March, after a six-month trial "
    "drew more evening visitors than expected. During the trial, visits after six o'clock averaged "
    "140 a day, and about half of those visitors were students looking for a quiet place to work. "
    "Loans of printed books barely changed, but bookings of the two meeting rooms tripled. The "
    "longer hours will need one more part-time librarian and will raise the heating bill. To pay "
    "for them, the council will close the building on Monday mornings, its quietest time, and "
    "charge businesses a small fee for the meeting rooms. Some parents objected, because a story "
    "hour for toddlers is held on Mondays. The head librarian said that it would move to "
    "Wednesdays, and that the new hours would be reviewed after a year."
)

_INCIDENT = (
    "At 14:05 the checkout service began to return errors for about a third of requests. The "
    "engineer on call first suspected that morning's release and rolled it back, which did not "
    "help. At 14:30 the team saw that the disk of one of the three database replicas was full. A "
    "nightly job that deletes old logs had been failing for nine days, since a password was "
    "changed, and its alerts went to a mailing list that nobody reads. The load balancer kept "
    "sending traffic to the replica because its health check only opens a connection and never "
    "runs a query. The team removed the replica from the pool at 14:41 and the errors stopped. No "
    "orders were lost, but about 2,300 customers had to try again. The health check will now run "
    "a real query, and disk alerts will page the engineer on call."
)

BUILT_IN = [
    TaskPrompt(task=task, prompt=prompt)
    for task, prompt in (
        ("chat", "Why does bread go stale faster in the fridge, and how should I store it?"),
        ("chat", "I start my first office job next week. How can I make a good impression?"),
        ("creative", "Write a short story about a ferry pilot whose river freezes overnight."),
        ("creative", "Write a poem of four stanzas about a market closing at dusk."),
        ("code", "Write a Python function that merges overlapping intervals, with an example."),
        ("code", "Write a JavaScript class for a queue of fixed capacity, with comments."),
        ("editing", f"Rename `res` to `totals` and give the whole function.\n\n{_FUNCTION}"),
        ("editing", f"Correct the mistakes in this letter and give it in full.\n\n{_LETTER}"),
        (
            "maths",
            "A tank holds 540 litres. One pipe adds 24 litres a minute while a leak loses 6. "
            "How long does the empty tank take to fill? Show each step.",
        ),
        ("maths", "Solve 3x + 2y = 19 and x - y = 3 step by step, then check the answer."),
        ("summary", f"Summarise this report in one paragraph.\n\n{_REPORT}"),
        ("summary", f"Summarise this incident: cause, impact and next steps.\n\n{_INCIDENT}"),
        ("japanese", "おいしい味噌汁の作り方を、順を追って説明してください。"),
        ("japanese", "会議の日程の変更をお願いする、丁寧なメールを書いてください。"),
    )
]
