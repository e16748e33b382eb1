"""What a long command says while it works, in a file and in a terminal."""

import os
import re
import sys
import threading

import pytest

from tbps.utils import logs


def test_a_redirected_log_has_totals_and_the_time_left(tbps, demo, data, monkeypatch):
    monkeypatch.setattr(logs, "LOGGED_SECONDS", 0)
    line = (
        r"^Epoch 0: 3 of 4 steps, \d\d:\d\d left \(\d\d:\d\d in the run\); total [\d.]+, cmpm [\d.]+, cmpc [\d.]+; "
        r"learning rate 0.002; [\d.,]+ pairs a second$"
    )
    assert re.search(line, tbps("train", **demo).out, re.MULTILINE)
    assert "Encoding images: 1 of 1 " in tbps("test", model_path="run", image_dir=data).out


def test_a_step_that_stalls_is_still_logged(monkeypatch):
    monkeypatch.setattr(logs, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(logs, "SILENT_SECONDS", 0)
    reader, writer = os.pipe()
    with open(reader) as log, open(writer, "w") as file:  # noqa: PTH123
        logs.start_logging(console=file)
        with logs.heartbeat():
            assert log.readline().startswith("Working, 00:0")
            with logs.progress(None, "Waiting", total=7, unit="files"):
                assert any(log.readline().startswith("Waiting: 0 of 7 files") for _ in range(100))


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
def test_a_silent_terminal_shows_a_status_that_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(logs, "BEAT_SECONDS", 0.01)
    screen, terminal = os.openpty()
    threads = set(threading.enumerate())
    with open(terminal, "w") as stream, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        with logs.heartbeat():
            shown = os.read(screen, 1000)
            print("found", flush=True)
        assert set(threading.enumerate()) <= threads
        while b"\n" not in shown:
            shown += os.read(screen, 1000)
    os.close(screen)
    line = ""
    for text in shown.decode().partition("\n")[0].split("\r"):  # each overwrites the line from its start
        line = text + line[len(text) :]
    assert b"Working, 00:0" in shown and line.strip() == "found"
