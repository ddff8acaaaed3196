"""A small HTTP client that hides nothing, and a parsed metrics page."""

import functools
import http.client
import json
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families


@dataclass
class HttpAnswer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.body)


def request(method, url, body=None, headers=None, tls=None, timeout=30):
    parts = urlsplit(url)
    if parts.scheme == "https":
        connection = http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=tls)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=timeout)
    try:
        connection.request(method, parts.path + (f"?{parts.query}" if parts.query else ""), body, headers or {})
        response = connection.getresponse()
        return HttpAnswer(response.status, response.headers, response.read())
    finally:
        connection.close()


@functools.lru_cache(maxsize=1000)
def _samples(family_text):
    """Tests poll, and most families are the same as in the last scrape, so each text is parsed only once."""
    return [sample for family in text_string_to_metric_families(family_text) for sample in family.samples]


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in re.split(r"(?m)^(?=# HELP )", text) for sample in _samples(family)]
        series = [(sample.name, *sorted(sample.labels.items())) for sample in self.samples]
        assert len(series) == len(set(series)), "a series appears twice"

    def find(self, name=None, **labels):
        return [each for each in self.samples if name in (None, each.name) and labels.items() <= each.labels.items()]

    def value(self, name, **labels):
        """The value of the one series that matches, or None."""
        found = self.find(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def by(self, label, name, **labels):
        return {sample.labels[label]: sample.value for sample in self.find(name, **labels)}

    def reason(self, signal, **labels):
        """Why a signal is absent, or None."""
        found = self.find("kvcache_signal_absent", signal=signal, **labels)
        assert len(found) <= 1, found
        return found[0].labels["reason"] if found else None
