"""Prompts with real answers. Answers to made-up words loop, which would flatter speculation."""

CHAT = [
    "Why is the sky blue during the day but red at sunset?",
    "Give me some advice for my first week at a new job.",
    "How do vaccines teach the body to fight a disease?",
    "I have eggs, spinach and rice. What can I cook tonight?",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "What is the difference between a process and a thread?",
    "Plan a rainy weekend in a city for a family with two children.",
    "Explain inflation to someone who has never studied economics.",
    "What led to the fall of the Western Roman Empire?",
    "Write a Python function that checks whether a number is prime.",
    "My houseplant's leaves are turning yellow. What should I do?",
    "Is it better to rent or to buy a home? Discuss both sides.",
    "How does a bicycle stay upright while it moves?",
    "Write a polite email that asks my landlord to repair the heating.",
    "What are good ways to learn a foreign language as an adult?",
    "Describe how a river shapes the land over thousands of years.",
]

_NOTICE = (
    "The town library will close for repairs on the first Monday of March and reopen six weeks "
    "later. During that time, books can be returned at the post office on Mill Street, and no late "
    "fees will be charged. The children's reading hour moves to the hall of the primary school, "
    "where it will begin at ten o'clock every Saturday. Members who have reserved a book will "
    "receive a message when it is ready to be collected from the mobile library."
)
_LETTER = (
    "Dear Ms. Okafor, thank you for you're letter about the delayed shipment. We has looked into "
    "the matter and found that the parcel was sent to the wrong warehouse. A replacement left our "
    "factory this morning and should arrive within three working days. We are very sorry for the "
    "trouble that this have caused, and we will of course refund the cost of delivery. Please "
    "write to us again if there is anything else that we can do."
)
_FUNCTION = """\
def summarize(orders):
    total = 0
    largest = None
    by_customer = {}
    for order in orders:
        amount = order["price"] * order["quantity"]
        total += amount
        by_customer[order["customer"]] = by_customer.get(order["customer"], 0) + amount
        if largest is None or amount > largest:
            largest = amount
    return {"total": total, "largest": largest, "by_customer": by_customer}"""
_SETTINGS = """\
{
  "name": "weather-station",
  "interval_seconds": 30,
  "sensors": ["temperature", "humidity", "wind_speed", "rainfall"],
  "storage": {"folder": "readings", "keep_days": 90, "compress": true},
  "alerts": {"frost_below": 2, "storm_above": 75, "quiet_hours": [22, 6]}
}"""

QUOTING = [
    f"Repeat the following notice word for word.\n\n{_NOTICE}",
    f"Correct the grammar of this letter, and change nothing else.\n\n{_LETTER}",
    f"Rename the variable `total` to `revenue` in this code.\n\n```python\n{_FUNCTION}\n```",
    f"Change keep_days to 30 in this JSON, and show all of it.\n\n```json\n{_SETTINGS}\n```",
]
"""Each answer should be mostly its prompt's text."""
