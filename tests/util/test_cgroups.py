"""Limits on memory and cores, in folders that are laid out as Linux lays out its control groups."""

import pytest

from xraygrad._util import cgroups
from xraygrad._util.threads import cpu_threads
from xraygrad.ct._memory import host_memory

LAYOUTS = {
    "systemd": (
        "0::/user.slice/job.scope/step\n",
        {
            "user.slice/memory.max": "max\n",
            "user.slice/job.scope/memory.max": "300000000\n",
            "user.slice/job.scope/step/memory.max": "900000000\n",
            "user.slice/cpu.max": "50000 100000\n",
            "user.slice/job.scope/cpu.max": "max 100000\n",
            "other.slice/memory.max": "5\n",
        },
    ),
    "Slurm, version 1": (
        "9:memory:/slurm/job_7/step_0\n4:cpu,cpuacct:/slurm/job_7\n1:name=systemd:/a:b\n",
        {
            "memory/slurm/job_7/memory.limit_in_bytes": "300000000\n",
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": "9223372036854771712\n",
            "cpu,cpuacct/slurm/cpu.cfs_quota_us": "-1\n",
            "cpu,cpuacct/slurm/cpu.cfs_period_us": "100000\n",
            "cpu,cpuacct/slurm/job_7/cpu.cfs_quota_us": "100000\n",
            "cpu,cpuacct/slurm/job_7/cpu.cfs_period_us": "100000\n",
        },
    ),
    "a container that sees only its own group": (
        "0::/docker/ab12\n",
        {"memory.max": "300000000\n", "cpu.max": "100000 100000\n"},
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_tightest_limit_above_the_process_is_respected(layout, tmp_path, monkeypatch, request):
    memberships, settings = LAYOUTS[layout]
    for name, text in {"memberships": memberships, **settings}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cgroups, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("XRAYGRAD_NUM_THREADS", raising=False)
    for limits in (cgroups.memory_limits, cgroups.core_limits):
        limits.cache_clear()
        request.addfinalizer(limits.cache_clear)
    assert (host_memory(), cpu_threads()) == (300_000_000, 1)
