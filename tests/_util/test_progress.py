"""When the progress bar shows."""

import io
import logging
import sys

import pytest

from halovae._util.progress import progress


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
