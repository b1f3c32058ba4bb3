import io
import os
import pty
import re

import pytest

from rocm_ci.display import Progress
from rocm_ci.github.log import make_display
from rocm_ci.text import Scrubber

ACTIVITY = {"GPU 0": ("t.py::test_fft[bold]\x1b[2J", 3.0), "GPU 1": ("t.py::test_hunter2", 90.0)}


def test_a_log_gets_plain_lines_now_and_then_in_every_stage():
    stream = io.StringIO()
    display = make_display(stream, Scrubber(["hunter2"]))
    for stage in ("single", "multi"):
        with display.section(stage):
            for tick in range(480):
                display.progress(Progress(tick, 2, 1000, tick / 4, ACTIVITY))
    log = stream.getvalue()
    assert (
        re.findall(r"progress: \d+/1,000 \(\d+%\), 2 red, (\d+) s", log)
        == ["10", "20", "40", "70", "100"] * 2
    )
    assert "GPU 1: t.py::test_*** for 90 s" in log
    assert not re.search("[\x1b\r]|test_fft", log)


def test_text_that_the_stream_cannot_encode_is_spelled_out():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii")
    make_display(stream).say("größe \x1b[31mred")
    assert stream.buffer.getvalue() == b"gr\\xf6\\xdfe red\n"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_a_bar_with_each_gpus_test(monkeypatch, no_color):
    for name, value in {"TERM": "xterm-256color", "COLUMNS": "100", "NO_COLOR": no_color}.items():
        monkeypatch.setenv(name, value)
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w", encoding="utf-8") as stream:
        display = make_display(stream, Scrubber(["hunter2"]))
        with display.section("unit"):
            display.progress(Progress(0, 0, None, 0.1, {}))
            display.progress(Progress(5, 1, 10, 2.0, ACTIVITY))
        display.say("Red. The end")
        shown = b""
        while b"The end" not in shown:
            shown += os.read(screen, 65536)
    os.close(screen)
    text = shown.decode()
    assert all(part in text for part in ("━", "5/10 (50%), 1 red", "GPU 0", "test_fft[bold]", "test_***"))
    assert "\x1b[2J" not in text
    assert bool(re.search(r"\x1b\[[0-9;]*m", text)) == (not no_color)
