import io
import logging

import pytest
from rich.console import Console

from mink.progress import ProgressBar

CALLS = [(0, "Reading", 0), (10, "Reading", 1), (20, "Reading", 2), (30, "Writing", 5), (40, "Writing", 6)]


@pytest.mark.parametrize("terminal", [False, True])
def test_a_bar_in_a_terminal_and_elsewhere_a_line_now_and_then(monkeypatch, caplog, terminal):
    monkeypatch.setenv("TERM", "xterm")
    console, clock = Console(file=io.StringIO(), force_terminal=terminal, width=120), [0]
    monkeypatch.setattr("rich._console", console)
    monkeypatch.setattr("mink.progress.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with caplog.at_level(logging.DEBUG, "mink"), ProgressBar() as bar:
        for seconds, stage, done in CALLS:
            clock[0] = seconds
            bar(stage, done, 10, "[red]")
    assert caplog.messages == ["Reading: 20%, [red], 0:01:20 left", "Writing: 60%, [red], 0:00:40 left"]
    assert {record.levelno for record in caplog.records} == {logging.DEBUG if terminal else logging.INFO}
    assert ("Reading: 10%, [red]" in console.file.getvalue()) == terminal
