"""The hit curve of a trace."""

from collections import OrderedDict

from hypothesis import given
from hypothesis import strategies as st

from kvgauge.forecast.curve import hit_curve


def simulate(requests, capacity):
    cache, blocks, tokens = OrderedDict(), 0, 0
    for chain, length in requests:
        hits = next((position for position, block in enumerate(chain) if block not in cache), len(chain))
        blocks, tokens = blocks + hits, tokens + min(4 * hits, length)
        for block in reversed(chain):
            cache[block] = cache.pop(block, None)
        while len(cache) > capacity:
            cache.popitem(last=False)
    return blocks, tokens


@given(st.lists(st.tuples(st.text("ab", min_size=1, max_size=5), st.integers(0, 3)), max_size=30))
def test_one_pass_equals_a_simulation_at_every_size(prompts):
    requests = [([text[: end + 1] for end in range(len(text))], 4 * len(text) - unfilled) for text, unfilled in prompts]
    curve = hit_curve(requests, 4)
    truth = [simulate(requests, capacity) for capacity in range(64)]
    assert [curve.at(capacity) for capacity in range(64)] == truth
    possible = truth[-1][1]
    enough = next(capacity for capacity, (_, tokens) in enumerate(truth) if 10 * tokens >= 9 * possible)
    assert curve.smallest_for(90) == (enough if possible else None)
