"""What a user sees during an update: lines in the log, and a progress bar on a terminal."""

import io
import logging
import re
import sys
import threading
from contextlib import closing
from unittest.mock import patch

import pytest
from safetensors.torch import save_file

from checkpoint_engine import ParameterServer, VllmEngine
from checkpoint_engine.base import narration
from checkpoint_engine.replication.transfer import Transfer
from checkpoint_engine.store import files
from checkpoint_engine.update.worker import connection
from tests.support.actors import wait_until
from tests.support.jobs import Job, bucket_setting
from tests.support.stand_ins import Vllm, client_of
from tests.support.tensors import model

A = model(1)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def server(monkeypatch):
    for name, value in bucket_setting(10_000).items():
        monkeypatch.setenv(name, value)
    with closing(Vllm()) as server:
        yield server


@pytest.fixture
def impatient(monkeypatch):
    """The narrator looks often, and draws a bar at once."""
    monkeypatch.setattr(narration, "_LOOK_S", 0.005)
    monkeypatch.setattr(narration, "_BAR_AFTER_S", 0)


def narrators():
    return [thread for thread in threading.enumerate() if thread.name.endswith("narrator")]


def test_each_update_logs_one_line(ps, server, caplog):
    caplog.set_level(logging.INFO, "checkpoint_engine")
    ps.publish("a", A, client_of(server), version="1")
    ps.update("a", client_of(server))
    ps.publish_async("b", A, client_of(server), version="2").result(60)
    ps.publish("c", A, [], version="3")
    lines = [record.getMessage() for record in caplog.records if record.name != narration.__name__]
    assert [re.sub(r"[\d.]+ (s|kB)", r"N \1", line) for line in lines] == [
        "updated 1 worker to 'a' (version 1, N kB) over mapped in N s, of which N s paused",
        "updated 1 worker to 'a' (version 1, N kB) over mapped in N s, of which N s paused",
        "updated 1 worker to 'b' (version 2, N kB) over zmq in N s, of which N s paused",
        "published 'c' (version 3, N kB) to no engine in N s",
    ]
    wait_until(lambda: not narrators(), "the narrators to end")


def test_a_slow_stage_says_what_it_is_waiting_for(ps, server, caplog, impatient):
    caplog.set_level(logging.INFO, "checkpoint_engine")
    engine = client_of(server)
    line = f"and is pausing the engines, which may first finish their requests. It is waiting for {engine!r}"

    def pause_slowly(body):
        with patch.object(narration, "_SLOW_S", 0.02):
            wait_until(lambda: line in caplog.text)

    server.before["pause"] = pause_slowly
    ps.publish("a", A, engine)
    (told,) = [message for message in caplog.messages if line in message]
    assert re.match(r"publish 'a' has run for \d+ s, and is pausing", told)


def test_with_no_log_and_no_terminal_there_is_no_output_and_no_thread(ps, server, capfd, caplog, impatient):
    caplog.set_level(logging.WARNING, "checkpoint_engine")
    wait_until(lambda: not narrators(), "the narrators of earlier tests to end")
    seen = []
    server.on_bucket = lambda *_: seen.append(narrators())
    ps.publish("a", A, client_of(server))
    assert (len(seen) > 1, any(seen), capfd.readouterr()) == (True, False, ("", ""))


@pytest.mark.parametrize("verb", ["publish", "publish_async"])
def test_a_terminal_shows_how_far_a_paired_or_a_remote_load_is(ps, server, monkeypatch, impatient, verb):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(connection, "TICK_S", 0)  # A remote worker then tells its share with every bucket.
    buckets = []

    def on_bucket(*_):
        buckets.append(None)
        if len(buckets) == 3:
            wait_until(lambda: re.search(r"'a', loading the weights: +[1-9]\d?%", terminal.getvalue()))

    server.on_bucket = on_bucket
    getattr(ps, verb)("a", A, client_of(server))
    ps.close()
    assert len(server.served) == 1
    assert re.search(r"\r +\r+$", terminal.getvalue())  # The bar has been wiped.


def test_a_terminal_shows_reads_and_fetches(ps, tmp_path, monkeypatch, impatient):
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())

    def until_shown(owner, name, text):
        original = getattr(owner, name)

        def slowly(*args):
            result = original(*args)
            wait_until(lambda: re.search(text, terminal.getvalue()))
            return result

        monkeypatch.setattr(owner, name, slowly)

    until_shown(files, "read_all", "publish 'a', reading files: 100%")
    until_shown(Transfer, "_take", "fetch 'copy', fetching the checkpoint: +[1-9]")
    save_file(A, tmp_path / "model.safetensors")
    ps.publish("a", tmp_path, [], use_shared_memory_pool=True)
    with ParameterServer(device="cpu") as joiner:
        assert joiner.fetch("copy", ps.get_metas()).total_bytes == sum(tensor.nbytes for tensor in A.values())


@pytest.mark.slow
def test_only_rank_0_tells_and_it_names_a_late_rank_as_the_reason(actors, server, tmp_path):
    url = server.url

    def publish(state):
        logging.basicConfig(filename=tmp_path / f"{state.rank}.log", force=True)
        logging.getLogger("checkpoint_engine").setLevel(logging.INFO)
        narration._REMIND_S, log = 0, tmp_path / "0.log"
        if state.rank == 1:
            wait_until(lambda: log.exists() and "It is waiting for the other ranks" in log.read_text())
        state.ps.publish("a", dict(list(A.items())[state.rank :: 2]), [VllmEngine(url)] * state.rank)

    Job(actors, 2, workers=[None] * 2).each(publish)
    assert (tmp_path / "0.log").read_text().count("updated 1 worker to 'a'") == 1
    assert (tmp_path / "1.log").read_text() == ""
