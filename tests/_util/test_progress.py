"""When the progress bar shows."""

import io
import logging
import sys
from types import SimpleNamespace

import pytest

from halovae._util.progress import item_progress, progress


@pytest.mark.parametrize(
    ("level", "is_terminal", "shows"),
    [(logging.INFO, True, True), (logging.INFO, False, False), (logging.WARNING, True, False)],
)
def test_the_bar_needs_a_terminal_and_logging_at_info(monkeypatch, caplog, level, is_terminal, shows):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    caplog.set_level(level, "halovae")
    with progress("decode", 3, "frames") as advance:
        advance(3)
    if shows:
        assert "decode" in stderr.getvalue() and "3/3" in stderr.getvalue()
    else:
        assert stderr.getvalue() == ""


def test_the_time_left_follows_the_work_and_reaches_a_log_too(monkeypatch, caplog):
    stderr, clock = io.StringIO(), iter([0, 30, 90, 0, 0, 0])
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr("halovae._util.progress.time", SimpleNamespace(monotonic=lambda: next(clock)))
    caplog.set_level(logging.INFO, "halovae")
    for is_terminal in (False, True):
        stderr.isatty = lambda is_terminal=is_terminal: is_terminal
        with item_progress("encode", items=10, work=100) as advance:
            advance(50)
            advance(25)
    assert caplog.messages == ["encode: 2 of 10 items, 00:30 left"]
    assert "encode: 2 of 10 items" in stderr.getvalue() and "75%" in stderr.getvalue()
