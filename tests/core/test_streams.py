"""Reading an array leaves Warp's current stream alone, which graph captures rely on."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import poisoned, put


def replayed(workspace):
    """Return exp(-0) as a graph computes it, captured on the workspace's stream."""
    with wp.ScopedStream(workspace.stream):
        depth, out = put([0]), poisoned(1)
        with wp.ScopedCapture(force_module_load=False) as capture:
            xg.transmit(depth, out_T=out, workspace=workspace, validate=False)
        wp.capture_launch(capture.graph)
        return out.numpy()[0]


def test_threads_that_read_arrays_together_leave_the_current_stream(cuda, monkeypatch):
    before, x, copy, seen = xg.Workspace().stream, put([1, 2]), wp.copy, []
    together = threading.Barrier(2, timeout=60)

    def overlapping(*arguments, **options):
        together.wait()
        seen.append(cuda.stream)
        copy(*arguments, **options)

    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(wp, "copy", overlapping)
        assert list(pool.map(lambda _: x.numpy().tolist(), range(2))) == [[1, 2]] * 2
    assert [*seen, cuda.stream] == [before] * 3
    assert replayed(xg.Workspace()) == 1


def test_reading_waits_for_a_non_blocking_current_stream_and_follows_strides(cuda):
    torch = pytest.importorskip("torch")
    side, values = torch.cuda.Stream(cuda.ordinal), np.arange(12).reshape(3, 4)
    source, x = put(values), poisoned((3, 4))
    with wp.ScopedStream(xg.Workspace(stream=wp.stream_from_torch(side)).stream):
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
        wp.copy(x, source)
        assert x.numpy().tolist() == values.tolist()
        assert x[:, ::2].numpy().tolist() == values[:, ::2].tolist()
