"""An engine that pushes the report in /load under the names of 256 sources, and prints a line after each round."""

import http.client
import itertools
import time
from pathlib import Path

report = Path("/load/report").read_bytes()
for round in itertools.count(1):
    for source in range(256):
        connection = http.client.HTTPConnection("127.0.0.1", 19841)
        body = report.replace(b"worker-NNN", b"worker-%03d" % source)
        connection.request("POST", "/api/v1/reports", body, {"Content-Type": "application/msgpack"})
        answer = connection.getresponse()
        assert answer.status < 300, answer.read()
        connection.close()
        # Later rounds leave most of the CPU to the scrapes.
        time.sleep(0 if round == 1 else 0.05)
    print(f"round {round}", flush=True)
