"""Engines for discovery to find, and a sidecar that follows a file of them."""

import contextlib
import json

from tests.support.events import Publisher, vllm_page
from tests.support.sidecar import SidecarProcess
from tests.support.upstream import FakeUpstream

QUICKLY = "--discovery.interval=200ms"


def port_of(endpoint):
    return int(endpoint.rpartition(":")[2])


def event_sources(*endpoints, replays=None):
    """vLLM's answer at /kv_event_sources, with an endpoint for each rank."""
    fixed = {"enable_kv_cache_events": True, "publisher": "zmq", "buffer_steps": 10000, "hwm": 100000, "topic": ""}
    ranks = enumerate(zip(endpoints, replays or [None] * len(endpoints), strict=True))
    return json.dumps({rank: {"endpoint": live, "replay_endpoint": replay, **fixed} for rank, (live, replay) in ranks})


class BindingVllm(contextlib.ExitStack):
    """A vLLM that binds its event sockets, and says so as a real one does. Only 127.0.0.1 has a replay socket."""

    def __init__(self, page=None, host="127.0.0.1", port=0):
        super().__init__()
        self.publisher = self.enter_context(Publisher(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*"))
        self.web = self.enter_context(FakeUpstream(page or vllm_page(), host=host, port=port))
        live, replay = (f"tcp://*:{port_of(each)}" for each in (self.publisher.endpoint, self.publisher.replay))
        self.web.routes["/kv_event_sources"] = event_sources(live, replays=[replay] if host == "127.0.0.1" else None)


def group(upstream, source=None, **labels):
    return {"targets": [upstream.address], "labels": {**({"source": source} if source else {}), **labels}}


class FileSidecar(SidecarProcess):
    """A sidecar with a --discovery.file of these groups."""

    def __init__(self, folder, *groups, flags=(QUICKLY,), **options):
        self.file = folder / "targets.json"
        self.list(*groups)
        super().__init__(f"--discovery.file={self.file}", *flags, **options)

    def list(self, *groups):
        self.file.with_suffix(".new").write_text(json.dumps(groups))
        self.file.with_suffix(".new").replace(self.file)


def scrape_when(sidecar, condition):
    return sidecar.wait_until(lambda: condition(page := sidecar.scrape()) and page, timeout=60)


def scrape_with(sidecar, sources):
    """The first scrape in which exactly these sources are there, up or down as given."""
    return scrape_when(sidecar, lambda page: page.by("source", "kvcache_source_up") == sources)


def status_of(sidecar):
    return sidecar.get("/api/v1/status").json()
