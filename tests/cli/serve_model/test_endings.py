"""Requests that end early, because the client hangs up or the server stops."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.cli.serve_model.support import PATHS, PROMPT, Endpoint, body_for
from tests.support.processes import wait_for


def held_share(endpoint):
    return endpoint.engine.report().tiers["device"].pinned_ratio


@pytest.mark.parametrize("held_pass", [2, 9], ids=["in prefill", "in decoding"])  # The prompt takes five passes.
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", PATHS)
def test_hanging_up_ends_the_request_with_the_pass_that_is_running(endpoint, route, stream, held_pass, caplog):
    body = body_for(route, PROMPT, 4000, stream=stream, cache_salt=f"{route} {stream} {held_pass}")
    with endpoint.holding(held_pass) as reached:
        with endpoint.send(route, body):
            assert reached.wait(30)
            assert endpoint.get("/health").status == 200
            assert held_share(endpoint) > 0
        endpoint.wait_for_open_requests(0)
    wait_for(lambda: endpoint.sequences() == (0, 0))
    assert (endpoint.passes, held_share(endpoint)) == (held_pass, 0)
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_leaves_the_queue_at_once(folder, stream):
    with Endpoint(folder, device_budget="12KiB") as endpoint, ThreadPoolExecutor(1) as clients:
        with endpoint.holding(1) as reached:
            first = clients.submit(endpoint.ask, "chat", PROMPT)
            assert reached.wait(30)
            with endpoint.send("chat", body_for("chat", PROMPT, 6, stream=stream)):
                wait_for(lambda: endpoint.sequences() == (1, 1))
            wait_for(lambda: endpoint.sequences() == (1, 0))
        text = first.result().text
        assert (endpoint.passes, endpoint.engine.report().prefix_cache.query_tokens) == (6, 38)
        assert text == endpoint.stock_answer(PROMPT)


@pytest.mark.parametrize("stream", [False, True])
def test_a_server_that_is_stopping_lets_a_request_finish(folder, stream):
    with Endpoint(folder) as endpoint, ThreadPoolExecutor(1) as clients:
        with endpoint.holding(3) as reached:
            reply = clients.submit(endpoint.ask, "chat", PROMPT, 20, stream)
            assert reached.wait(30)
            for _ in range(2):
                endpoint.server.handle_exit(signal.SIGTERM, None)
            wait_for(lambda: not endpoint.server.servers[0].is_serving())
        assert reply.result().text == endpoint.stock_answer(PROMPT, 20)


@pytest.mark.parametrize("cause", ["timeout", "second Ctrl-C"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_the_shutdown_cuts_short_is_told_so(folder, stream, cause, caplog):
    with (
        Endpoint(folder, shutdown_timeout=0 if cause == "timeout" else 600) as endpoint,
        ThreadPoolExecutor(1) as clients,
    ):
        with endpoint.holding(3) as reached:
            reply = clients.submit(endpoint.ask, "chat", PROMPT, 4000, stream)
            assert reached.wait(30)
            endpoint.server.handle_exit(signal.SIGINT, None)
            if cause == "timeout":
                wait_for(lambda: "did not finish within --shutdown-timeout: 1" in caplog.text)
            else:
                endpoint.server.handle_exit(signal.SIGINT, None)
        with pytest.raises(openai.APIError, match="the server is shutting down"):
            reply.result()
