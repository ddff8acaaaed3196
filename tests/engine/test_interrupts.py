"""Ctrl-C, as a real signal, at chosen moments."""

import itertools
import signal

import pytest

from kvgauge.engine.blocks.catalog import Catalog
from kvgauge.engine.interrupts import uninterrupted
from tests.engine.support import assert_rows_add_up, build, engine_for, feed, tiny, tokens


@pytest.fixture(autouse=True)
def _as_in_a_terminal():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


def interrupt_in_bookkeeping(patch, moment):
    calls, tally = itertools.count(), Catalog._add_to_gauges
    patch.setattr(Catalog, "_add_to_gauges", lambda *given: (next(calls) == moment and interrupt(), tally(*given)))


def test_the_engine_works_on_after_an_interrupt_in_its_bookkeeping(monkeypatch, tmp_path):
    model = tiny()
    with engine_for(model, 4, 3, 60, tmp_path) as engine:
        for moment in range(0, 200, 7):
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                interrupt_in_bookkeeping(patch, moment)
                engine.generate(tokens(61, seed=moment), max_new_tokens=900)
            report = engine.report()
            assert (report.schedule.active_seqs, report.schedule.cache_usage) == (0, 0)
            assert_rows_add_up(report.residency)
            feed(engine, model, tokens(61, seed=moment))


def test_an_interrupted_close_still_persists(monkeypatch, tmp_path):
    engine = engine_for(tiny(), 10, 0, 20, tmp_path)
    feed(engine, tiny(), tokens(21))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_in_bookkeeping(patch, 0)
        engine.close()
    with engine_for(tiny(), 10, 0, 20, tmp_path) as engine:
        assert feed(engine, tiny(), tokens(21)) == 20


def test_a_forward_pass_is_interrupted_at_once():
    model, reached = build(), []
    with engine_for(model, 10) as engine, pytest.raises(KeyboardInterrupt):
        model.model.layers[0].register_forward_hook(interrupt)
        model.model.layers[1].register_forward_hook(lambda *_: reached.append(1))
        engine.generate(tokens(9), max_new_tokens=1)
    assert reached == []


def test_a_second_interrupt_is_not_held_back():
    sent = 0
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        for _ in range(5):
            sent += 1
            interrupt()
    assert sent == 2
