"""Sizes and durations."""

import pytest

from kvgauge.common.units import format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 * 2**20), ("2GB", 2 * 10**9), ("2Gi", 2**31), (" 1.5 kib ", 1536), ("100B", 100), (0, 0)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1", "1.5", "1,5GB", "lots", "2 GiBs", True])
def test_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="512MiB"):
        parse_size(text)


@pytest.mark.parametrize(("text", "seconds"), [("500ms", 0.5), ("30s", 30), ("5m", 300), ("1h30m", 5400), ("2.5", 2.5)])
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-1s", "soon", "5 minutes", "nan", "1m5"])
def test_what_is_not_a_duration(text):
    with pytest.raises(ValueError, match="500ms"):
        parse_duration(text)


def test_sizes_for_people():
    assert [format_size(size) for size in (0, 1536, 2**30, 2**52)] == ["0 B", "1.5 KiB", "1 GiB", "4096 TiB"]
