"""An engine that reports one more token each time. When /tmp/stop appears, it prints its last count and ends."""

import time
from pathlib import Path

from kvgauge.reports import PrefixCacheReport, Report, Reporter

tokens = 0


def report():
    global tokens
    tokens += 1
    return Report(prefix_cache=PrefixCacheReport(query_tokens=tokens))


with Reporter(report):
    while not Path("/tmp/stop").exists():
        time.sleep(0.5)
print(tokens)
