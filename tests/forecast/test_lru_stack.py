"""The LRU stack, against a plain list."""

import random
from itertools import accumulate, takewhile

import pytest

from kvgauge.forecast.lru_stack import LruStack


@pytest.mark.parametrize("limit", [None, 1, 40, 700])
def test_depths_equal_a_plain_list(limit):
    rng = random.Random(limit)
    stack, plain = LruStack(limit), []
    for _ in range(2000):
        start = rng.randrange(900)
        chain = list(range(start, start + rng.randrange(1, 12)))
        chain = rng.choice([chain, chain, chain[::-1], chain + chain[:2]])
        known = takewhile(plain.__contains__, chain)
        assert stack.depths(chain) == list(accumulate((plain.index(key) + 1 for key in known), max))
        if rng.random() < 0.2:
            stack.remove_all([start])
            plain = [key for key in plain if key != start]
        else:
            stack.touch(chain)
            for key in reversed(chain):
                plain = [key, *(other for other in plain if other != key)][:limit]
        assert len(stack) == len(plain)
    assert [stack.depths([key]) for key in plain] == [[depth] for depth in range(1, len(plain) + 1)]


def test_depths_stay_exact_across_regions_and_renumbering():
    stack = LruStack(limit=150_000)
    for start in range(0, 400_000, 1000):
        stack.push_all(range(start, start + 1000))
    assert stack.depths([399_999, 300_000, 250_000, 249_999]) == [1, 100_000, 150_000]
