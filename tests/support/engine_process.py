"""kvgauge's engine on a small random model, reporting from a process of its own and doing as it is told.

Each line on standard input calls a method of ``Session``, and the result is printed as a line of JSON.
"""

import contextlib
import json
import subprocess
import sys

from tests.support.processes import Process
from tests.support.tools import ROOT

BLOCK_TOKENS = 8
TIER_BLOCKS = {"device": 20, "host": 20, "disk": 200}
_ANSWER = "answer: "


class EngineProcess(Process):
    def __init__(self, push_url, folder, source="engine"):
        command = [sys.executable, "-m", __name__, push_url, folder, source]
        super().__init__(command, stdin=subprocess.PIPE, cwd=ROOT)

    def _answers(self):
        lines = self.log().split("\n")[:-1]
        return [json.loads(line.removeprefix(_ANSWER)) for line in lines if line.startswith(_ANSWER)]

    def do(self, *call):
        before = len(self._answers())
        self.process.stdin.write(json.dumps(call).encode() + b"\n")
        self.process.stdin.flush()
        return self.wait_until(lambda: self._answers()[before:], timeout=120)[0]


class Session:
    def __init__(self, folder):
        from kvgauge.engine.blocks import persistence
        from tests.engine import support

        persistence.IDLE_SECONDS = 3600  # A test compares a report with later ones, so nothing may move meanwhile.
        self.support, self.model = support, support.tiny()
        self.engine = support.engine_for(self.model, **TIER_BLOCKS, path=folder, block=BLOCK_TOKENS)
        self.held = contextlib.ExitStack()
        self.hidden = False

    def report(self):
        report = self.engine.report()
        if self.hidden:
            report.schedule.cache_usage = None
        return report

    def generate(self, seed, tokens):
        """Whether the answer is the stock cache's."""
        prompt, settings = self.support.tokens(tokens, seed), {"max_new_tokens": 8, "do_sample": False}
        answer = self.engine.generate(prompt, **settings)
        self.engine.flush()
        return answer.equal(self.model.generate(prompt, **settings))

    def hold(self, seed, tokens):
        """Leave a request running."""
        prompt = self.support.tokens(tokens, seed)
        cache = self.held.enter_context(self.engine.cache_for(prompt))
        self.model(prompt[:, cache.get_seq_length() :], **self.support.with_cache(self.model, cache))

    def release(self):
        self.held.close()

    def hide_usage(self, hidden):
        self.hidden = hidden


def main(push_url, folder, source):
    from kvgauge.cli.options import import_engine

    import_engine()
    import msgspec
    import torch

    from kvgauge.reports import Reporter

    session = Session(folder)
    with torch.no_grad(), session.engine, Reporter(session.report, push_url, source, interval=0.2):
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(_ANSWER + msgspec.json.encode(getattr(session, method)(*arguments)).decode(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
