"""The bands of evicted blocks."""

import random

from kvgauge.forecast.evictions import EvictedBlocks


def test_each_band_holds_what_its_scale_adds_and_the_rest_is_forgotten():
    evicted = EvictedBlocks()
    evicted.push(list(range(100)), capacity=10)
    assert (evicted.find(range(100)), len(evicted)) == ([10, 20, 40], 70)
    assert [evicted.find([key]) for key in (90, 89, 29)] == [[1, 0, 0], [0, 1, 0], [0, 0, 0]]
    assert (evicted.take([99, 99, 30]), len(evicted)) == ([1, 0, 1], 68)


def test_memory_stays_bounded_while_the_same_blocks_come_and_go():
    evicted, chance = EvictedBlocks(), random.Random(0)
    evicted.push([-1], capacity=100)
    for _ in range(5000):
        evicted.push([chance.randrange(20)], capacity=100)
    assert evicted.find([-1]) == [1, 0, 0]
    assert sum(map(len, evicted._bands)) < 400
