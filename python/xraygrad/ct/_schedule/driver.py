"""Taking a job from its plan to its report, whether the slabs go to a file or stay in memory."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from typing import Any, Protocol

from xraygrad.ct._io.report import make_report
from xraygrad.ct._schedule.job import Job, SlabPlan
from xraygrad.ct._schedule.split import SlabBounds
from xraygrad.ct._schedule.workers import Workers
from xraygrad.ct._solve.objective import Callback
from xraygrad.ct._solve.slab import Slab

Progress = Callable[[float, int], object]


class Store(Protocol):
    """Where a run keeps its plan and its finished slabs."""

    #: The plan of the run that is being resumed, if one is.
    plan: SlabPlan | None
    #: The summary of each finished slab, by its number.
    finished: dict[int, dict[str, Any]]

    def decode(self, job: Job, slabs: list[SlabBounds]) -> Job:
        """Return the job as it is best run in about these slabs."""

    def prepare(self, job: Job) -> None:
        """Make room for the result."""

    def begin(self, plan: SlabPlan) -> None:
        """Keep the plan, before the first slab is finished."""

    def finish(self, index: int, slab: Slab) -> None:
        """Keep a slab, and add its summary to ``finished``."""


def _fill(
    job: Job, plan: SlabPlan, store: Store, workers: Workers, progress: Progress, callback: Callback
) -> None:
    """Reconstruct the missing slabs, with no more under way than there are threads."""
    waiting = [k for k in reversed(range(len(plan.slabs))) if k not in store.finished]
    running: dict[Future[Slab], int] = {}
    fractions, ended = dict.fromkeys(store.finished, 1.0), threading.Event()

    def step(index: int, iteration: int, loss: float) -> None:
        if ended.is_set():
            raise CancelledError
        fractions[index] = 0.99 * iteration / job.settings.iterations
        if callback is not None:
            callback(iteration, loss)

    try:
        while waiting or running:
            progress(sum(fractions.copy().values()), len(plan.slabs))
            threads = max(workers.threads(), 1)
            while waiting and len(running) < threads:
                index = waiting.pop()
                watch = functools.partial(step, index) if workers.in_process else None
                running[workers.submit(job.reconstruct, plan.slabs[index], watch)] = index
            done = wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done
            while done:  # store the slabs that succeeded first, so that a failure loses none
                future = min(done, key=lambda future: future.exception() is not None)
                done.remove(future)
                store.finish(index := running.pop(future), future.result())
                fractions[index] = 1.0
                del future
        progress(len(plan.slabs), len(plan.slabs))
    finally:
        ended.set()


def run(
    job: Job,
    store: Store,
    workers: Workers,
    progress: Progress | None = None,
    callback: Callback = None,
) -> dict[str, Any]:
    """Plan the job unless it is being resumed, put its slabs in the store, and report."""
    stored = store.plan

    def split(job: Job) -> tuple[list[SlabBounds], str]:
        return workers.run(job.slabs, workers.local, stored and stored.slabs)

    # What cannot fit is refused before the scan is read, though the survey may yet widen it.
    job = store.decode(job, split(job)[0])
    if stored:
        workers.run(job.require_same_frames, stored.survey)
    survey = stored.survey if stored else workers.run(job.make_survey)
    job = dataclasses.replace(job, survey=survey)
    slabs, device = split(job)
    store.prepare(job)
    plan = stored or SlabPlan(slabs, survey, device)
    if not store.finished:
        store.begin(plan)
    _fill(job, plan, store, workers, progress or (lambda *_: None), callback)
    summaries = [store.finished[k] for k in range(len(slabs))]
    report = make_report(
        survey, job.settings, summaries, job.scan, job.shape[0], job.factor, plan.device
    )
    spans = [[slices.start, slices.stop] for slices in map(plan.slices, range(len(slabs)))]
    return report | {"slabs": spans, "memory": max(map(job.needs.on_device, slabs))}
