"""Downloads, against a server of our own on loopback."""

import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from conftest import shared

import dialogbench as db
from dialogbench.acts.data import multiwoz as reader
from dialogbench.tables.download import checksum, fetch

CONTENT = b"PK" + bytes(5000)
SUMS = {"db/val.json.zip": checksum(CONTENT, "git")}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr("dialogbench.tables.download.WAITS", (0, 0, 0, 0))


@pytest.fixture
def server(monkeypatch):
    """Set `server.answer` to a function from the path to (status, body, announced length)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            status, body, length = self.server.answer(self.path)
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.url, httpd.asked = f"http://127.0.0.1:{httpd.server_port}", []
        threading.Thread(target=httpd.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield httpd
        httpd.shutdown()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((200, CONTENT[:-1] + b"!", None), "checksum is wrong"),
        ((200, b"\n<!DOCTYPE html><title>Sign in</title>", None), "an HTML page"),
        ((200, CONTENT[:100], len(CONTENT)), "connection was cut"),
        ((404, b"", None), "server refused .404"),
    ],
)
def test_a_bad_download_is_named_and_not_kept(server, answer, message):
    server.answer = lambda path: answer
    with pytest.raises(db.DialogbenchError, match=f"val.json.zip: .*{message}.*point `data`"):
        fetch(server.url, SUMS, Path("cache"))
    assert os.listdir("cache/db") == []
    server.answer = lambda path: (200, CONTENT, None)
    assert (fetch(server.url, SUMS, Path("cache")) / "db/val.json.zip").read_bytes() == CONTENT


def test_what_may_pass_is_tried_again_with_progress_and_a_refusal_is_not(server, capsys):
    answers = iter([(503, b"", None), (429, b"", None), (200, CONTENT[:9], len(CONTENT)), (200, CONTENT, None)])
    server.answer = lambda path: next(answers, (404, b"", None))
    assert (fetch(server.url, SUMS, Path("cache")) / "db/val.json.zip").read_bytes() == CONTENT
    assert "file 1 of 1: 5.0" in capsys.readouterr().err
    with pytest.raises(db.DialogbenchError, match="404"):
        fetch(server.url, SUMS, Path("other"))
    assert len(server.asked) == 5


def test_no_network(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as deaf:  # ours, and never listening
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(db.DialogbenchError, match="cannot be reached"):
            fetch(f"http://127.0.0.1:{deaf.getsockname()[1]}", SUMS, Path("cache"))


def test_a_good_file_is_fetched_once_and_a_damaged_one_again(server):
    server.answer = lambda path: (200, CONTENT, None)
    for _ in range(2):
        fetch(server.url, SUMS, Path("cache"))
    assert len(server.asked) == 1
    Path("cache/db/val.json.zip").write_bytes(b"PK")
    assert (fetch(server.url, SUMS, Path("cache")) / "db/val.json.zip").read_bytes() == CONTENT


def test_multiwoz_is_downloaded_when_no_data_is_given(server, multiwoz, monkeypatch):
    """The pinned checksums are the real files'. The training split is not at hand, so dev stands in for it."""
    import io
    import zipfile

    train = io.BytesIO()
    with zipfile.ZipFile(train, "w") as packed, zipfile.ZipFile(multiwoz / "val.json.zip") as dev:
        packed.writestr("train.json", dev.read("val.json"))
    server.answer = lambda path: (
        200,
        train.getvalue() if "train.json" in path else (multiwoz / path[1:]).read_bytes(),
        None,
    )
    monkeypatch.setattr(reader, "URL", server.url)
    monkeypatch.setattr(reader, "cache_folder", lambda: Path("cache").resolve())
    monkeypatch.setitem(reader.CHECKSUMS, "train.json.zip", checksum(train.getvalue(), "git"))
    run = db.train("mle", "multiwoz", preset="smoke")
    assert len(server.asked) == len(reader.CHECKSUMS) and "train" in run.config["data"] and run.result["notes"] == []
    assert (
        run.result["fingerprint"] == db.evaluate("rule", "multiwoz", data=multiwoz, dialogues=50).summary["fingerprint"]
    )


def test_without_any_training_file_dev_is_divided(multiwoz):
    import shutil

    world = reader.read_multiwoz(Path(shutil.copytree(multiwoz, "alone", copy_function=shutil.copyfile)))
    assert [len(world.goals[split]) for split in ("train", "dev", "test")] == [899, 100, 1000]
    assert "nine tenths of dev" in world.notes[0]


def test_retail_is_downloaded_from_its_two_folders(server, tmp_path, monkeypatch):
    files = shared("data/tau2_retail")
    server.answer = lambda path: (200, (files / Path(path).name).read_bytes(), None)
    monkeypatch.setenv("DIALOGBENCH_CACHE", str(tmp_path))
    monkeypatch.setattr("dialogbench.service.retail.world.URL", server.url)
    assert len(db.make("retail").records["orders"]) == 1000
    assert {"/domains/retail/db.json", "/user_simulator/simulation_guidelines.md"} < set(server.asked)
