"""Let jobs of equal priority share time, however long their chunks are.

A slot that runs for d seconds while r rivals wait for its w workers has had its share of the next
d * (1 + r / w) seconds. Its account says when that time ends, and that is its next turn. So a slot
with long chunks sits out for a while, and one with short chunks runs several in a row.
"""

import math

NO_ACCOUNT = -math.inf

# How far ahead of the oldest waiting call a slot's turn may be. That call can wait as much longer.
_MAX_CREDIT_SECONDS = 0.1
# Within this of its share a slot joins the back of the queue, so that like jobs simply alternate.
_SLACK_SECONDS = 0.005


def charged(
    account: float, began: float, now: float, rivals_per_worker: float, backlog: float
) -> float:
    """The account after a chunk from ``began`` until ``now``; calls wait ``backlog`` now."""
    if not rivals_per_worker:
        return NO_ACCOUNT
    seconds = now - began
    ahead = 0.0 if account == NO_ACCOUNT else account - began
    # Debts are bounded too: the rivals that they were counted from may be long gone.
    ahead = min(max(ahead, -_MAX_CREDIT_SECONDS - backlog), max(_MAX_CREDIT_SECONDS, 2 * seconds))
    return now + ahead + seconds * rivals_per_worker


def resumed(account: float, now: float) -> float:
    """The account of a slot that had nothing to do. That earns no credit, and pays debts off."""
    return account if account > now else NO_ACCOUNT


def next_turn(account: float, now: float) -> float:
    return now if account == NO_ACCOUNT or abs(account - now) < _SLACK_SECONDS else account
