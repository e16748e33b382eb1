"""What a long command says while it works, in a file and in a terminal."""

import ctypes
import logging
import multiprocessing
import os
import re
import select
import signal
import struct
import threading
from contextlib import contextmanager, redirect_stderr

import pytest

from tbps.utils import logs


def test_a_redirected_log_has_totals_and_the_time_left(tbps, demo, data, monkeypatch):
    monkeypatch.setattr(logs, "LOGGED_SECONDS", 0)
    line = (
        r"^Epoch 0: 3 of 4 steps, \d\d:\d\d left \(\d\d:\d\d left in the run\); "
        r"total [\d.]+, cmpm [\d.]+, cmpc [\d.]+; learning rate 0.002; [\d.,]+ pairs a second$"
    )
    assert re.search(line, tbps("train", **demo).out, re.MULTILINE)
    assert "Encoding images: 1 of 1 " in tbps("test", model_path="run", image_dir=data).out


@pytest.fixture
def beating(monkeypatch):
    """Gives a context manager within which a quick heartbeat runs."""
    monkeypatch.setattr(logs, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(logs, "_finished_work", threading.Event())

    @contextmanager
    def beat():
        before = set(threading.enumerate())
        logs.start_heartbeat()
        (thread,) = set(threading.enumerate()) - before
        try:
            yield
        finally:
            logs.stop_heartbeat()
            thread.join()

    return beat


def test_a_step_that_stalls_is_still_logged(beating, monkeypatch):
    monkeypatch.setattr(logs, "SILENT_SECONDS", 0)
    reader, writer = os.pipe()
    with open(reader) as log, open(writer, "w") as file:  # noqa: PTH123
        logs.start_logging(console=file, level=logging.WARNING)
        with beating():
            assert log.readline().startswith("Still working after")
            with logs.progress(None, "Waiting", total=7, unit="files"):
                assert any(log.readline().startswith("Waiting: 0 of 7 files") for _ in range(100))


@pytest.fixture
def terminal():
    """A terminal: the descriptor from which its screen is read, and the stream that writes to it."""
    if not hasattr(os, "openpty"):
        pytest.skip("needs a terminal")
    screen, device = os.openpty()
    with open(device, "w") as stream:  # noqa: PTH123
        yield screen, stream
    os.close(screen)


def test_a_silent_terminal_shows_a_spinner_that_leaves_no_trace(beating, terminal):
    screen, stream = terminal
    with redirect_stderr(stream), beating():
        shown = os.read(screen, 1000)
    print("done", file=stream)
    while b"\n" not in shown:
        shown += os.read(screen, 1000)
    assert re.match(rb"\S\x08", shown) and b" \b" in shown and re.sub(rb".\x08", b"", shown).strip() == b"done"


def test_the_spinner_turns_while_a_library_stops_every_thread(beating, terminal):
    screen, stream = terminal
    with redirect_stderr(stream), beating():
        os.read(screen, 1000)
        library = ctypes.PyDLL(None)  # its calls keep the interpreter's lock
        waiting = ctypes.create_string_buffer(struct.pack("ihh", screen, select.POLLIN, 0))
        while library.poll(waiting, 1, 50):  # the thread's last marks
            library.read(screen, ctypes.create_string_buffer(1000), 1000)
        assert library.poll(waiting, 1, 60_000) == 1


def test_a_forked_command_that_is_killed_while_it_logs_holds_up_no_later_test():
    def die_while_logging():
        with logs.tqdm.external_write_mode(), logs.Progress.get_lock():
            os.kill(os.getpid(), signal.SIGKILL)

    locks = [*logs.tqdm.get_lock().locks, *logs.Progress.get_lock().locks]
    (process := multiprocessing.get_context("fork").Process(target=die_while_logging)).start()
    process.join()
    for lock in locks:
        assert lock.acquire(timeout=5)
        lock.release()
