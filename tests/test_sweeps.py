"""Sweeps in other processes: whatever is killed, the rest is kept and nothing is left running."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch
from test_learners import QUICK, final_weights
from test_papermill import papermill

import dialogbench as db
from dialogbench.api.studies import workers
from dialogbench.runs.run import runs_under, weights_of

HOOKS = """
import os, signal, time
from pathlib import Path

def once(name):
    first = not Path(name).exists()
    Path(name).touch()
    return first

def die(row, learner):
    if row["step"] > 2048 and once("died"):
        os.kill(os.getpid(), signal.SIGKILL)

def fail(row, learner):
    if once("failed"):
        raise ValueError("the hook broke")

def linger(row, learner):
    if row["step"] > 2048 and once("lingers"):
        parent = os.getppid()
        Path("ids").write_text(f"{parent} {os.getpid()} {row['step']}")
        Path("ids").rename("waiting")
        while os.getppid() == parent:
            time.sleep(0.01)
        time.sleep(0.5)
"""


@pytest.fixture(autouse=True)
def hooks(scratch_folder):
    Path("hooks.py").write_text(HOOKS)


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def trainers():
    """The processes that have ever trained here, and whether each is still running."""
    ids = {found for log in Path("runs/logs").iterdir() for found in re.findall(r"Process (\d+)", log.read_text())}
    states = {pid: subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout.strip() for pid in ids}
    return {int(pid): state[:1] not in (b"", b"Z") for pid, state in states.items()}


def finished():
    return {path.parent: path.stat().st_mtime_ns for path in Path("runs").glob("*/result.json")}


@contextmanager
def started(*arguments):
    process = subprocess.Popen([sys.executable, *arguments])
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_a_killed_worker_and_a_failed_run_lose_nothing_else():
    arms = {"fine": {}, "also fine": {"lr": 0.004}, "killed": {"callbacks": "hooks.py:die"}}
    arms |= {"broken": {"callbacks": "hooks.py:fail"}}
    done = papermill("compare", arms=json.dumps(arms), seeds=0, preset="smoke", device="cpu", jobs=2)
    assert done.returncode != 0 and "2 of 4 runs failed" in done.stderr
    assert "'killed', seed 0: Its process was killed by signal 9" in done.stderr
    assert "'broken', seed 0: ValueError: the hook broke" in done.stderr
    kept = finished()
    assert len(kept) == 2 and len(trainers()) >= 2 and not any(trainers().values())

    runs = db.compare(arms, [0], jobs=0, **QUICK).runs
    assert len(finished()) == 4 and kept.items() < finished().items()
    assert torch.equal(final_weights(runs["fine"][0]), final_weights(runs["killed"][0]))


def test_a_dead_worker_is_replaced(monkeypatch):
    """These workers answer that all went well, unless their job's log is called `fatal`."""
    code = (
        "import os, sys\nfor job in sys.stdin: os.kill(os.getpid(), 9) if 'fatal' in job else print('null', flush=True)"
    )
    monkeypatch.setattr(workers, "_SERVE", code)
    jobs = [workers.Job({"device": "cpu", "threads": 1}, log, "", "") for log in ("before", "fatal", "after")]
    failures = {job.log: failure for job, failure in workers.run_locally(jobs, 1, gpus=0)}
    assert failures == {"before": None, "fatal": "Its process was killed by signal 9.", "after": None}


def test_gpus_are_dealt_round_and_an_interrupt_ends_every_process(monkeypatch):
    """These workers only note their jobs, and wait for the end of their orders."""
    noting = "import os, sys; open(f'{os.getpid()}.job', 'w').write(input() + os.environ['OMP_NUM_THREADS']); "
    monkeypatch.setattr(workers, "_SERVE", noting + "sys.stdin.read()")

    def interrupted(futures):
        until(lambda: sum(path.stat().st_size > 0 for path in Path().glob("*.job")) == 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(workers, "as_completed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        list(workers.run_locally([workers.Job({"device": "auto", "threads": 4}, "", "", "")] * 5, 3, gpus=2))
    notes = {int(path.stem): path.read_text() for path in Path().glob("*.job")}
    assert sorted(json.loads(note[:-1])[0]["device"] for note in notes.values()) == ["cuda:0", "cuda:0", "cuda:1"]
    for pid, note in notes.items():
        assert note[-1] == "4"
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_dask_cluster_outlives_one_of_its_workers():
    from concurrent.futures import ThreadPoolExecutor

    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    local += ["--scheduler-file", "scheduler.json"]
    arms = {"fine": {}, "orphaned": {"callbacks": "hooks.py:linger"}}
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        stack.enter_context(started("-m", "dask", "scheduler", "--port", "0", *local))
        until(lambda: Path("scheduler.json").exists() and Path("scheduler.json").read_text().endswith("}"))
        with pytest.raises(db.DialogbenchError, match="had no worker for 1 seconds"):
            db.compare(arms, [0], scheduler="scheduler.json", patience=1, **QUICK)
        hosts = [
            stack.enter_context(started("-m", "dask", "worker", "--nthreads", "1", "--no-nanny", *local)) for _ in "ab"
        ]
        address = json.loads(Path("scheduler.json").read_text())["address"]
        sweep = pool.submit(db.compare, arms, [0], scheduler=address, patience=60, **QUICK)
        until(lambda: Path("waiting").exists() or sweep.done())
        parent, child, step = map(int, Path("waiting").read_text().split())
        (victim,) = [host for host in hosts if host.pid == parent]
        victim.kill()
        until(lambda: not trainers()[child])
        (orphaned,) = [run for run in map(db.load, runs_under("runs")) if "callbacks" in run.config["code"]]
        assert weights_of(orphaned, "last")[0] > step, "it did not save on its way out"
        runs = sweep.result().runs
        assert len(trainers()) == 3 and not any(trainers().values())
        there = db.benchmark("rule", "small", out_dir="there", scheduler=address, progress=False)
    assert there.rows == db.benchmark("rule", "small", jobs=0, progress=False).rows and any(
        Path("there/logs").iterdir()
    )
    assert torch.equal(final_weights(runs["fine"][0]), final_weights(runs["orphaned"][0]))
