"""Timing a loader, and the heading of a Markdown table."""

import time

SECONDS = 1.5


def rate(batches, start=None, seconds=SECONDS):
    """Over whole and part epochs, from `start` on."""
    rows, start = 0, start or time.time()
    while True:
        for batch in batches:
            if (now := time.time()) > start + seconds:
                return rows / seconds
            rows += next(iter(batch.values())).shape[0] * (now > start)


def heading(*cells):
    print(f"\n| {' | '.join(cells)} |\n" + "|---" * len(cells) + "|")
