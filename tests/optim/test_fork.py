import multiprocessing
import threading

import pytest
import warp as wp

import xraygrad as xg
from arrays import put


def fit(before=lambda: None):
    x = put([0], grad=True)

    def objective():
        before()
        return xg.mse(x, put([3]))

    xg.minimize(objective, x, max_iterations=9)
    return x.numpy()[0]


def use_a_tape_and_minimize():
    x = put([0], grad=True)
    with wp.Tape() as tape:
        loss = xg.mse(x, put([3]))
    tape.backward(loss)
    assert x.grad.numpy()[0] == -6
    assert fit() == pytest.approx(3)
    # A new thread may be given the identity of the one that the fork left behind.
    found = []
    thread = threading.Thread(target=lambda: found.append(fit()))
    thread.start()
    thread.join()
    assert found == [pytest.approx(3)]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("evaluation", [1, 2])
def test_a_child_forked_while_another_thread_is_in_its_objective_can_fit(evaluation, cpu):
    inside, forked, calls, found = threading.Event(), threading.Event(), [], []

    def wait():
        calls.append(None)
        if len(calls) == evaluation:
            inside.set()
            forked.wait(120)

    fit()  # This compiles the kernels.
    thread = threading.Thread(target=lambda: found.append(fit(wait)))
    child = multiprocessing.get_context("fork").Process(target=use_a_tape_and_minimize)
    thread.start()
    try:
        assert inside.wait(60)
        child.start()
        child.join(60)
        child.kill()
    finally:
        forked.set()
        thread.join()
    assert child.exitcode == 0
    assert found == [pytest.approx(3)]
