"""The two maps and the set of bounded size."""

import random

import pytest

from kvgauge.forecast.recent import RecentKeys, RecentMap, RoughSet


def keys(count, seed):
    chance = random.Random(seed)
    return [chance.getrandbits(60) for _ in range(count)]


def test_a_map_keeps_its_latest_entries_and_forgets_the_oldest():
    recent = RecentMap(10)
    for number in range(100):
        recent.update([(number, -number)])
    assert set(range(90, 100)) <= recent.among(list(range(100))) <= set(range(80, 100))
    recent.update([(95, "new")])
    assert (recent.get(95), recent.pop(95), recent.get(95), recent.get(0)) == ("new", "new", None, None)


def test_a_table_gives_each_keys_last_value():
    table, (first, second, unknown) = RecentKeys(1000), keys(3, 0)
    table.put([first, second], 1)
    table.put([second], 255)
    assert table.get([first, second, unknown]) == [1, 255, 0]


def test_a_full_table_keeps_its_latest_keys_and_knows_no_others():
    table, written = RecentKeys(2**14), keys(2**17, 0)
    table.put(written, 1)
    assert sum(table.get(written[-(2**12) :])) > 0.995 * 2**12
    assert sum(table.get(written[-(2**13) :])) > 0.95 * 2**13
    assert sum(table.get(written[: 2**16])) + sum(table.get(keys(2**16, 1))) == 0


def test_a_key_that_is_written_again_stays():
    table, [kept] = RecentKeys(2**10), keys(1, 0)
    table.put([kept], 1)
    for seed in range(1, 100):
        table.put(keys(2**7, seed), 2)
        assert table.get([kept]) == [1]
        table.put([kept], 1)


def test_a_set_knows_only_the_keys_of_earlier_calls():
    rough, (first, second, third) = RoughSet(2**16), keys(3, 0)
    assert rough.add([]) == []
    assert rough.add([first, second, second]) == [False, False, False]
    assert rough.add([second, third, first]) == [True, False, True]


@pytest.mark.parametrize(("latest", "share"), [(2**12, 0.96), (2**13, 0.93)])
def test_a_full_set_keeps_its_latest_keys_and_mistakes_few_others(latest, share):
    rough, written = RoughSet(2**16), keys(2**18, 0)
    rough.add(written)
    known = rough.add(written[-latest:] + keys(2**14, 1))
    assert sum(known[:latest]) > share * latest
    assert sum(known[latest:]) < 0.01 * 2**14
