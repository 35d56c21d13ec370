"""Sharing slabs among Dask workers, all of which run on this machine's loopback address."""

import signal
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest

from slab_runs import COMMAND, files, records, run, tall_scan
from xraygrad import ct
from xraygrad.ct._schedule import workers as scheduling

LOOPBACK = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tall_scan("scan.h5")


def test_two_workers_of_which_one_is_killed_write_the_same_bits(device):
    pytest.importorskip("distributed")
    import psutil

    killed = []

    def kill_one(finished, slabs):
        if finished and not killed:
            workers = [p for p in psutil.Process().children() if "spawn_main" in str(p.cmdline())]
            killed.append(finished)
            workers[-1].send_signal(signal.SIGKILL)

    run("plain.tif", slab=1)
    run(slab=1, workers=2, device=device, progress=kill_one)
    assert killed[0] < 12
    assert files("out.tif") == files("plain.tif")


def test_a_running_scheduler_serves_too_and_is_left_running(device):
    distributed = pytest.importorskip("distributed")
    run("plain.h5")
    with distributed.LocalCluster(n_workers=1, processes=False, **LOOPBACK) as cluster:
        run("out.h5", scheduler=cluster.scheduler_address, device=device)
        assert cluster.status.name == "running"
    assert files("out.h5") == files("plain.h5")


def test_without_dask_only_workers_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    monkeypatch.setitem(sys.modules, "dask", None)
    with pytest.raises(ct.ScanError, match=r"xraygrad\[dask\]"):
        run(workers=2)
    assert len(run(method="fbp")["slabs"]) == 6


def test_local_workers_take_work_only_from_the_holder_of_the_runs_key(cpu):
    distributed = pytest.importorskip("distributed")
    with scheduling.start_workers(cpu, 1, None) as started:
        client = started.executor._client
        addresses = [client.scheduler.address, *client.nthreads()]
        assert [address.split("://")[0] for address in addresses] == ["tls", "tls"]
        for security in (None, distributed.Security.temporary()):
            with pytest.raises((OSError, TypeError)):
                distributed.Client(addresses[0], security=security, timeout=0.5)


def test_a_scheduler_with_no_workers_is_named_and_the_run_goes_on_when_one_joins(device, capsys):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(n_workers=0, processes=False, **LOOPBACK) as cluster:
        threading.Timer(1.5, cluster.scale, [1]).start()
        report = run(scheduler=cluster.scheduler_address, device=device, method="fbp")
    assert capsys.readouterr().out.count("has no workers") == 1
    assert len(report["slabs"]) == 6


def test_a_scheduler_that_dies_gets_one_line_and_the_slabs_are_kept(cpu):
    pytest.importorskip("distributed")
    program = (
        "import distributed, time\n"
        f"cluster = distributed.LocalCluster(n_workers=1, processes=False, **{LOOPBACK})\n"
        "print(cluster.scheduler_address, flush=True)\n"
        "time.sleep(100)"
    )
    tall_scan("scan.h5", rows=60)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as cluster:
        flags = f"-o out.tif --slab=1 --device=cpu --scheduler={cluster.stdout.readline()}"
        with subprocess.Popen(
            [*COMMAND, "reconstruct", "scan.h5", *flags.split()], **pipes
        ) as ours:
            while not records() and ours.poll() is None:
                time.sleep(0.01)
            cluster.kill()
            errors = ours.communicate(timeout=60)[1]
    assert ours.returncode == 1
    assert ["scheduler was lost" in line for line in errors.splitlines()] == [True]
    assert records()
    assert not Path("out.tif").exists()


@pytest.mark.parametrize(("is_dask_cuda", "expected"), [(False, [0, 1, 2, 3]), (True, [0] * 4)])
def test_each_worker_gets_its_own_gpu(monkeypatch, is_dask_cuda, expected):
    """dask-cuda has already rotated each worker's list of GPUs."""
    pytest.importorskip("distributed")
    gpus = [types.SimpleNamespace(is_cuda=True, ordinal=k) for k in range(4)]
    monkeypatch.setattr("xraygrad.Workspace", lambda _: types.SimpleNamespace(device=gpus[0]))
    monkeypatch.setattr("warp.get_cuda_device_count", gpus.__len__)
    monkeypatch.setattr("warp.get_cuda_device", gpus.__getitem__)
    if is_dask_cuda:
        monkeypatch.setitem(sys.modules, "dask_cuda", types.ModuleType("dask_cuda"))
    chosen = []
    for name in range(4):
        monkeypatch.setattr("distributed.get_worker", lambda k=name: types.SimpleNamespace(name=k))
        chosen.append(scheduling._on_worker(None, lambda gpu: gpu.ordinal, ()))
    assert chosen == expected
