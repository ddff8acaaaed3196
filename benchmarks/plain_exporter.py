"""An exporter as prometheus-client's documentation would have it: a labelled Gauge a metric, and its own server.

It sets its gauges from the metrics text on standard input, and prints a line for each empty one that it reads.
"""

import functools
import sys

from prometheus_client import Gauge, start_http_server
from prometheus_client.parser import text_string_to_metric_families


@functools.cache
def gauge(name, *labels):
    return Gauge(name, name, labels)


@functools.cache
def series(text):
    [sample] = next(text_string_to_metric_families(f"{text} 0")).samples
    return gauge(sample.name, *sample.labels).labels(**sample.labels)


if __name__ == "__main__":
    start_http_server(int(sys.argv[1]), "127.0.0.1")
    for line in sys.stdin:
        if line == "\n":
            print(flush=True)
        elif not line.startswith("#"):
            text, _, value = line.rpartition(" ")
            series(text).set(float(value))
