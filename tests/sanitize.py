"""The CUDA tests under compute-sanitizer, a process for each file: ``nox -s sanitize``.

Each tool must first find a fault planted for it, so that its silence on the tests means something.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import warp as wp

#: For each tool, CUDA code with a fault on the 64 unwritten ints at ``p``, and what it is called.
FAULTS = {
    "memcheck": ("p[64] = 1;", "Invalid __global__ write"),
    "racecheck": (
        "__shared__ volatile int s[64]; s[threadIdx.x] = 1; p[threadIdx.x] = s[63 - threadIdx.x];",
        "Race reported",
    ),
    "initcheck": ("p[threadIdx.x] += 1;", "Uninitialized __global__ memory read"),
}
ENVIRONMENT = {
    "XRAYGRAD_TEST_DEVICES": "cuda:0",
    "OMP_NUM_THREADS": "1",
    "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",  # inside a pool, the tools see no array's edges
}
#: Tests that use the GPU from other processes. With JAX, following children can crash the tool.
WITH_CHILDREN = re.compile("_slabs|test_endurance|test_call")
#: Tests that a tool cannot judge. initcheck misses copies that XLA makes for a loop, even with no
#: xraygrad in it, and its own records grow step by step. racecheck loses track of launches that
#: several threads make on one stream.
BEYOND = {
    "memcheck": (),
    "racecheck": ("each_thread_has_its_own_default_workspace",),
    "initcheck": ("under_vmap", "memory_stays_flat"),
}


def sanitized(tool, *arguments, children=False, launches=0):
    command = [
        "compute-sanitizer",
        f"--tool={tool}",
        f"--target-processes={'all' if children else 'application-only'}",
        f"--launch-count={launches}",
        "--launch-timeout=600",  # after the default's 10 s of imports, a process hangs for ever
        "--error-exitcode=86",
        "--report-api-errors=no",  # some tests make CUDA refuse an allocation
        "--show-backtrace=device",
        *(["--kernel-name=kns=_cuda_kernel_"] if tool == "racecheck" else []),  # Warp's alone
        sys.executable,
        *arguments,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, env=ENVIRONMENT | dict(os.environ), check=False, **pipes)


def is_clean(tool, launches, tests):
    chosen = " and ".join(f"not {name}" for name in BEYOND[tool])
    scope = {"children": bool(WITH_CHILDREN.search(tests)), "launches": launches}
    ran = sanitized(tool, "-m", "pytest", "-q", "-k", chosen, tests, **scope)
    summary = " ".join(ran.stdout.splitlines()[-2:])
    print(f"{tool} {tests}: {ran.stdout if ran.returncode else summary}", flush=True)
    return ran.returncode == 0


def plant(tool):
    @wp.func_native(f"int* p = (int*)address; {FAULTS[tool][0]}")
    def fault(address: wp.uint64): ...

    @wp.kernel(module="unique", enable_backward=False)
    def faulty(address: wp.uint64):
        fault(address)

    array = wp.empty(64, dtype=wp.int32, device="cuda:0")
    wp.launch(faulty, 64, [array.ptr], device="cuda:0", block_dim=64)
    wp.synchronize()


def main():
    files = sorted(map(os.path.relpath, Path(__file__).parent.rglob("test_*.py")))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", default=files, help="as pytest names them")
    parser.add_argument("--tool", choices=FAULTS, action="append", help="default: all three")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes at a time")
    parser.add_argument("--launches", type=int, default=0, help="check only each process's first")
    parser.add_argument("--plant", choices=FAULTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.plant:
        return plant(options.plant)
    wp.config.log_level = wp.LOG_WARNING
    if not (wp.is_cuda_available() and shutil.which("compute-sanitizer")):
        return "this needs a CUDA device, and the CUDA toolkit's compute-sanitizer on the PATH"
    failed = []
    for tool in options.tool or FAULTS:  # in turn, as racecheck slows all that shares its GPU
        if FAULTS[tool][1] not in (said := sanitized(tool, __file__, f"--plant={tool}").stdout):
            return f"{tool} missed its planted fault:\n{said}"
        with ThreadPoolExecutor(options.jobs) as pool:
            clean = pool.map(partial(is_clean, tool, options.launches), options.tests)
        failed += [f"{tool} {t}" for t, ok in zip(options.tests, clean, strict=True) if not ok]
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
