"""`make gpu-check` and its job, as far as the CPU can show them."""

import importlib
import itertools
import json
import sys
import types

import pytest
import torch

from gpu import test_cuda
from support.processes import ROOT, run, succeed

TRANSPORTS = "shared_memory", "socket", "grpc"


@pytest.fixture
def job(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("gpu_job")


def test_the_dry_run_has_every_case(tmp_path):
    out = tmp_path / "job.json"
    succeed(sys.executable, ROOT / "benchmarks", "gpu", "--dry-run", "--seconds", 0, "--out", out)
    assert list(tmp_path.iterdir()) == [out]
    report = json.loads(out.read_text())
    assert (report["finished"], report["failed"]) == (True, [])
    for workload in ("pixels", "jpeg"):
        served = [report["cases"][f"{workload}, batchwire, {name}"] for name in TRANSPORTS]
        assert tuple(case["stats"]["transport"] for case in served) == TRANSPORTS
        for case in [*served, report["cases"][f"{workload}, DataLoader"]]:
            assert case["rows_checked"] > 0 == case["mismatches"]
            assert 0 < case["training"]["idle_share"] < 1
            assert case["training"]["share_of_pinned_copy"] > 0
            assert case["loading"]["share_of_pinned_copy"] > 0
    assert len(report["cases"]["tokens, transfer options, batch 4"]["rows_per_second"]) == 4


@pytest.mark.parametrize(
    ("name", "key"), [("pixels", "image"), ("pixels", "label"), ("jpeg", "image")]
)
def test_one_wrong_bit_fails_the_run(job, tmp_path, monkeypatch, name, key):
    def corrupt(_, batch):
        if next(steps) == 2:
            batch[key][(-1,) * batch[key].ndim] ^= 1
        return batch

    steps, out = itertools.count(), tmp_path / "job.json"
    monkeypatch.setattr(job.Cases, "_send", corrupt)
    table = job.generate(job.DRY.workloads[name])
    cases, report = job.Cases(table, 4, job.Training(torch.device("cpu")), 0), job.Report(out)
    assert report.run("corrupt", cases.dataloader, 0, trial=True)["mismatches"] == 1
    with pytest.raises(SystemExit, match="wrong checksum: corrupt"):
        report.finish()


def test_the_file_is_written_as_cases_end_and_an_error_stops_none(job, tmp_path):
    report = job.Report(tmp_path / "job.json")
    report.run("broken", lambda: 1 / 0)
    report.run("sound", lambda: {"rows_per_second": {}})
    written = json.loads((tmp_path / "job.json").read_text())
    assert (written["finished"], written["failed"]) == (False, ["broken"])
    assert list(written["cases"]) == ["broken", "sound"]
    assert "ZeroDivisionError" in written["cases"]["broken"]["error"]


@pytest.mark.parametrize("failing", ["unittest", "benchmarks", "neither"])
def test_make_runs_the_job_after_a_failing_test_and_then_fails(tmp_path, failing):
    python = tmp_path / "python.sh"
    python.write_text(f'echo "ran $* in $PYTHONPATH"; case "$*" in *{failing}*) exit 1; esac')
    arguments = "--silent", "gpu-check", f"GPU_PYTHON=sh {python}", "GPU_JOB=--seconds 1"
    done = run("make", *arguments, cwd=ROOT, env={"PYTHONPATH": "/wheels", "MAKEFLAGS": ""})
    assert "ran benchmarks gpu --seconds 1" in done.stdout
    assert f"{ROOT}/client:/wheels\n" in done.stdout
    assert (done.returncode == 0) == (failing == "neither")


def test_the_job_fails_without_a_gpu(job, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA device"):
        job.gpu()


@pytest.mark.parametrize("teraflops", [2, 50])
def test_the_gpu_tests_queue_as_much_time_on_a_slow_device_as_on_a_fast_one(monkeypatch, teraflops):
    def multiply(_, times):
        queued.append(times * 2 * test_cuda.SIDE**3 / (teraflops * 1e12))

    queued = []
    monkeypatch.setattr(test_cuda, "multiply", multiply)
    monkeypatch.setattr(test_cuda, "time", types.SimpleNamespace(perf_counter=lambda: sum(queued)))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    test_cuda.keep_busy(f"a device of {teraflops}")
    assert queued[-1] == pytest.approx(test_cuda.BUSY_SECONDS, rel=0.2)
