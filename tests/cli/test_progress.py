"""The line that shows a long job's progress."""

import io

from kvgauge.cli.progress import ProgressLine


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


def shown(stream, seconds, whole=200):
    """What a job prints that reports once at each of these seconds, and does one unit of work in each."""
    progress = ProgressLine(stream, iter([0, *seconds]).__next__)
    for second in seconds:
        progress.show("Reading", second, whole)
    progress.close()
    return stream.getvalue()


def test_a_short_job_prints_nothing():
    assert shown(TerminalStream(), [0, 1]) == ""


def test_a_log_gets_a_line_now_and_then():
    assert shown(io.StringIO(), range(25)) == "Reading: 1%\nReading: 6%\nReading: 11%\n"
    assert shown(io.StringIO(), [2048], whole=None) == "Reading: 2 KiB\n"


def test_a_terminal_gets_one_line_that_is_wiped_at_the_end():
    assert shown(TerminalStream(), [2, 100]) == f"\rReading: 1%\rReading: 50%\r{' ' * 12}\r"
