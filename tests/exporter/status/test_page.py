"""The status page, in a real browser."""

import time

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, copy, open_row, row
from tests.support.events import vllm_page
from tests.support.processes import closed_port
from tests.support.reports import AWKWARD_NAMES, full_report
from tests.support.sidecar import SidecarProcess
from tests.support.upstream import FakeUpstream

PHONE = {"width": 390, "height": 844}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def sidecar():
    with SidecarProcess("--push.ttl", "10m") as sidecar:
        yield sidecar


@pytest.fixture
def page(browser):
    """A page that must ask for nothing but itself, and have no error."""
    context, requested, complaints = browser.new_context(), [], []
    page = context.new_page()
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("dialog", complaints.append)
    page.on("console", lambda line: "Failed to load resource" in line.text or complaints.append(line.text))
    yield page
    context.close()
    assert (len({url.partition("?")[0] for url in requested}), complaints) == (1, [])


def report(name, usage=0.3, waiting=0, queries=100_000, hits=80_000, **more):
    return {
        "source": name,
        "schedule": {"cache_usage": usage, "waiting_seqs": waiting, "preemptions": 0},
        "prefix_cache": {"query_tokens": queries, "hit_tokens": {"device": hits}},
    } | more


def names(page):
    return page.locator("tr.row .name")


def share(page, part, whole, side):
    measure = "([part, whole, side]) => [part, whole].map(s => document.querySelector(s).getBoundingClientRect()[side])"
    part, whole = page.evaluate(measure, [part, whole, side])
    return pytest.approx(part / whole, abs=0.02)


def test_fill_hits_and_layers_are_drawn_to_scale(sidecar, page):
    layers = [
        {"global_layer": 0, "stats": {"current_device_bytes": 1024, "current_disk_bytes": 3072}},
        {"global_layer": 1},
    ]
    sidecar.push(
        {
            "source": "w",
            "residency": {"current_device_bytes": 2**29, "per_layer": layers},
            "tiers": {
                "device": {"capacity_bytes": 2**30, "pinned_ratio": 0.25, "resident_ratio": 0.5},
                "host": {"capacity_tokens": 8192},
            },
            "prefix_cache": {"query_tokens": 1000, "hit_tokens": {"device": 600, "host": 200}},
        }
    )
    page.goto(sidecar.web)
    expect(page.locator("[data-tier=device]")).to_contain_text("50% resident · 25% pinned · 512 MiB of 1 GiB")
    assert share(page, "[data-tier=device] .resident", "[data-tier=device] .bar", "width") == 0.5
    assert share(page, "[data-tier=device] .pinned", "[data-tier=device] .bar", "width") == 0.25
    expect(page.locator("[data-tier=host]")).to_contain_text("fill not reported")
    assert share(page, "[data-hits=host] i", "[data-hits=host] .bar", "width") == 0.2
    expect(page.locator("[data-signal=prefix_hits]")).to_contain_text("80% of 1,000 tokens")
    assert share(page, ".layers .disk", ".layers", "height") == 0.75
    expect(page.locator(".layers .unknown")).to_have_attribute("title", "layer 1: not reported")


def test_it_refreshes_itself_and_never_invents_a_value(sidecar, page):
    page.goto(sidecar.web)
    expect(page.locator("main")).to_contain_text("No source has reported yet")
    expect(page.locator("main")).to_contain_text(sidecar.reports_url)
    usage = page.locator("[data-signal=usage]")
    for value, text in ((0.9996, ">99.9%"), (None, "not reported not_reported"), (0, "0%")):
        sidecar.push({"source": "w", "schedule": {"cache_usage": value}})
        expect(usage).to_contain_text(text)
        assert ("%" in row(page, "w").inner_text() + usage.inner_text()) == (value is not None)


def test_trouble_is_on_the_first_screen_of_a_desk_and_a_phone(page):
    with closed_port() as port, SidecarProcess(f"--upstream=z-dead=http://127.0.0.1:{port}/metrics") as sidecar:
        for number in range(39):
            sidecar.push(report(f"w-{number}", *((0.97, 40) if number == 30 else ()), model="a/long-name" * 20))
        page.goto(sidecar.web)
        expect(page.locator("#counts")).to_contain_text("40 sources 39 up 1 down 1 saturated")
        assert names(page).all_text_contents()[:5] == ["z-dead", "w-30", "w-0", "w-1", "w-2"]
        expect(row(page, "w-30")).to_contain_text("saturated 40 waiting")
        assert page.title() == "1 down · 1 saturated · kvgauge"
        for size in (page.viewport_size, PHONE):
            page.set_viewport_size(size)
            expect(row(page, "w-30")).to_be_in_viewport(ratio=1)
        expect(open_row(page, "z-dead")).to_contain_text(f"kvgauge doctor http://127.0.0.1:{port}/metrics")
        open_row(page, "w-30")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_a_fall_in_hits_is_plain_beside_the_lifetime_ratio_with_its_cause(sidecar, page):
    def counted(queries, hits, evicted):
        misses = {"query_tokens": queries, "tokens": {"other_replica": 2 * 10**6, "evicted": evicted}}
        return report("w", queries=queries, hits=hits, misses=misses)

    sidecar.push(counted(10**7, 8 * 10**6, 0))
    page.goto(sidecar.web)
    expect(page.locator("#cause")).to_contain_text("since tracking began 20% of prompt tokens were cached on another")
    sidecar.push(counted(10**7 + 10**4, 8 * 10**6 + 500, 9500))
    expect(page.locator("#hits")).to_contain_text("5% (79.9% since start)")
    expect(page.locator("#cause")).to_contain_text("last minute 95% of prompt tokens had been evicted: more cache")
    expect(row(page, "w")).to_contain_text("hits fell from 80% to 5%")
    expect(page.locator("#hits svg .area")).to_be_visible()


def test_a_graph_draws_nothing_in_a_gap_and_a_line_for_0(sidecar, page):
    sidecar.push(report("w"))
    page.goto(sidecar.web)
    probe = """() => {
        const svg = document.querySelector("#hits svg");
        drawGraph(svg, "zz  AA");
        const has = (part, x, y) => svg.querySelector(part).isPointInFill(new DOMPoint(x, y));
        return [[38.5, 40, 42, 44].map(x => has(".area", x, 25)), svg.querySelector(".line").getAttribute("d")];
    }"""
    assert page.evaluate(probe) == [[False, True, False, False], "M39 1V1h1V1h1M43 52V52h1V52h1"]


def test_ranks_sorting_and_the_filter_work_by_keyboard(sidecar, page):
    for rank in reversed(range(12)):
        sidecar.push(report("group", usage=0.5, dp_rank=str(rank)))
    for name, usage in (("b", 0.1), ("absent", None), ("c", 0.8)):
        sidecar.push(report(name, usage, model="other" if usage else None))
    page.goto(sidecar.web)
    expect(names(page)).to_have_text(["absent", "b", "c", "group"])
    for key in ("/", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(names(page)).to_have_text(["c", "group", "b", "absent"])
    page.keyboard.press("Enter")
    expect(names(page)).to_have_text(["b", "group", "c", "absent"])
    page.keyboard.type("/OTHER")
    expect(names(page)).to_have_text(["b", "c"])
    page.get_by_role("searchbox").fill("group")
    for key in (*["Tab"] * 9, "Enter"):
        page.keyboard.press(key)
    expect(names(page)).to_have_text(["group", *(f"rank {rank}" for rank in range(12))])
    expect(open_row(page, "rank 10")).to_contain_text("80% of 100,000 tokens")


def test_a_source_stays_open_when_another_comes_and_however_many_ranks_are_opened(sidecar, page):
    for rank in range(17):
        sidecar.push(report("group", dp_rank=str(rank)))
    page.goto(sidecar.web)
    sidecar.push(report("other"))
    expect(names(page)).to_have_count(19)
    for rank in range(17):
        open_row(page, f"rank {rank}")
    expect(page.locator("tr.detail")).to_have_count(15)
    expect(names(page)).to_have_count(19)


def test_on_a_phone_a_reason_stays_in_its_cell(sidecar, page):
    sidecar.push({"source": "w", "absent": dict.fromkeys(("usage", "prefix_hits"), "unsupported")})
    page.set_viewport_size(PHONE)
    page.goto(sidecar.web)
    assert page.locator("tr.row td").evaluate_all("all => all.filter(td => td.scrollWidth > td.clientWidth)") == []


def test_figures_stay_live_while_the_selection_focus_and_scroll_position_stay(sidecar, page):
    for number in range(60):
        sidecar.push(report(f"w-{number}", model=f"model-{number}"))
    page.goto(sidecar.web)
    usage = open_row(page, "w-40").locator("[data-signal=usage] span")
    usage.evaluate("span => getSelection().setBaseAndExtent(span.firstChild, 5, span.firstChild, 19)")
    top = row(page, "w-40").bounding_box()["y"]
    state = "[getSelection().toString(), document.activeElement.ariaLabel]"
    sidecar.push(report("w-40", 0.456, model="model-40"))
    expect(usage).to_contain_text("45.6%")
    assert (page.evaluate(state), row(page, "w-40").bounding_box()["y"]) == (["as the backend", "w-40"], top)
    # The row itself now moves to the top, and back.
    for waiting, first in ((9, "w-40"), (0, "w-0")):
        sidecar.push(report("w-40", 0.99, waiting, model="model-40"))
        expect(names(page).first).to_have_text(first)
        assert page.evaluate(state) == ["as the backend", "w-40"]


def test_a_sidecar_that_hangs_gets_a_notice_within_5_s_and_ages_go_on(sidecar, page):
    sidecar.push(report("w"))
    page.clock.install()
    page.goto(sidecar.web)
    with sidecar.frozen():
        page.clock.run_for(5000)
        assert "kvgauge is not answering" in page.get_by_role("alert").inner_text(timeout=1000)
        page.clock.fast_forward("03:00")
        expect(row(page, "w").locator(".age")).to_have_text("3 min")
        expect(row(page, "w").locator(".state")).to_have_text("was: up")
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(row(page, "w").locator(".state")).to_have_text("up")


@pytest.mark.parametrize(("status", "notice"), [(502, "HTTP 502"), (401, "HTTP 401"), (200, "such as a login page")])
def test_a_proxys_own_page_never_replaces_ours(sidecar, page, status, notice):
    sidecar.push(report("w"))

    def forward(request):
        answer = sidecar.get(request.path.removeprefix("/behind"))
        request.answer(200, answer.body, Content_Type=answer.headers["Content-Type"])

    with FakeUpstream() as proxy:
        proxy.routes["/behind"] = proxy.routes["/behind/"] = forward
        page.goto(f"{proxy.base}/behind/")
        proxy.routes["/behind/"] = lambda request: request.answer(status, "<main>Sign in</main>")
        expect(page.get_by_role("alert")).to_contain_text(notice)
        expect(row(page, "w")).to_contain_text("was: up")
        proxy.routes["/behind/"] = forward
        expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.parametrize("host", ["127.0.0.1", "plain.test"])
def test_the_copy_button_copies_a_whole_fix(page, host):
    with FakeUpstream(vllm_page()) as upstream, SidecarProcess(f"--upstream=a<b>={upstream.url}") as sidecar:
        page.goto(sidecar.web.replace("127.0.0.1", host))
        commands = sidecar.get("/api/v1/status").json()["sources"][0]["signals"]["forecast"]["commands"]
        shown = page.locator("tr.detail .command").all()
        assert [copy(page, each) for each in shown] == [each["text"] for each in commands] != []


def test_names_stay_text(sidecar, page):
    awkward = [*AWKWARD_NAMES, "</script></noscript><img src=x><!--"]
    for name in awkward:
        fields = {"model": name, "dp_rank": name, "backend": name, "gpus": {name: {"memory_used_bytes": 1}}}
        sidecar.push(full_report(name) | fields | {name: 1})
    page.goto(sidecar.web)
    assert sorted(names(page).all_text_contents()) == sorted(awkward)
    for toggle in page.locator(".toggle").all():
        toggle.click()
    expect(page.locator("tr.detail")).to_have_count(len(awkward))
    details = "".join(page.locator("tr.detail").all_text_contents())
    assert all(f"rank {name}" in details for name in awkward)
    assert page.locator("main script, img").count() == 0


def test_without_javascript_it_still_lists_and_opens_sources(browser, sidecar):
    sidecar.push(report("a"))
    sidecar.push(report("b", 0.95, 3))
    page = browser.new_page(java_script_enabled=False)
    page.goto(sidecar.web)
    assert "1 saturated" in page.inner_text("#counts")
    page.get_by_role("link", name="b", exact=True).click()
    assert "95%" in page.inner_text("[data-signal=usage]")
    page.close()


def test_refreshes_ask_nothing_of_an_upstream_which_is_read_on_a_schedule_of_its_own():
    with FakeUpstream(vllm_page()) as upstream:
        with SidecarProcess(f"--upstream=a={upstream.url}", "--upstream.interval=1h") as sidecar:
            states = {sidecar.get("/?refresh").json()["rows"][0][4] for _ in range(30)}
            time.sleep(1.5)
            assert (states - {"unread"}, len(upstream.asked("/metrics"))) == ({"up"}, 1)
        with SidecarProcess(f"--upstream=a={upstream.url}", "--upstream.interval=100ms") as sidecar:
            sidecar.wait_until(lambda: len(upstream.asked("/metrics")) > 5)
            del upstream.routes["/metrics"]
            sidecar.wait_until(lambda: sidecar.get("/?refresh").json()["rows"][0][4] == "down")
