import numpy as np
import pytest
import scipy.optimize
import warp as wp

import xraygrad as xg
from arrays import bits, poisoned, put


@wp.kernel
def rosenbrock(x: wp.array[wp.float64], loss: wp.array[wp.float64]):
    i = wp.tid()
    valley, miss = x[i + 1] - x[i] * x[i], wp.float64(1) - x[i]
    wp.atomic_add(loss, 0, wp.float64(100) * valley * valley + miss * miss)


@wp.kernel
def distance(x: wp.array[wp.vec3], loss: wp.array[float]):
    loss[0] = wp.length_sq(x[0] - wp.vec3(1.0, -2.0, 3.0))


@wp.func_native(
    "loss.data[0] = x.data[0] * x.data[0];", "adj_x.data[0] -= 2 * x.data[0] * adj_loss.data[0];"
)
def wrong_square(x: wp.array[float], loss: wp.array[float]): ...


@wp.kernel
def misleading(x: wp.array[float], loss: wp.array[float]):
    wrong_square(x, loss)


def objective_of(kernel, x, threads=1, dtype=wp.float32):
    def objective():
        loss = wp.zeros(1, dtype=dtype, requires_grad=True)
        wp.launch(kernel, threads, [x], [loss])
        return loss

    return objective


@pytest.mark.parametrize(("lower", "upper"), [(None, None), (None, 0.7), (1.2, 3.0)])
def test_it_finds_the_minimum_that_scipy_finds(lower, upper):
    start = np.array([-1.2, 1, 0.5, 0.8, 1.4, 0.9])
    x = put(start, "f8", grad=True)
    objective = objective_of(rosenbrock, x, 5, wp.float64)
    result = xg.minimize(objective, x, lower=lower, upper=upper, max_iterations=300)
    rosen, slope = scipy.optimize.rosen, scipy.optimize.rosen_der
    theirs = scipy.optimize.minimize(
        rosen, start, jac=slope, bounds=[(lower, upper)] * 6, tol=1e-14
    )
    assert result.converged, result.message
    np.testing.assert_allclose(x.numpy(), theirs.x, atol=1e-5)
    assert result.losses == sorted(result.losses, reverse=True)
    assert result.iterations == len(result.losses) - 1 <= 3 * theirs.nit
    assert result.losses[-1] == pytest.approx(rosen(x.numpy()), abs=1e-12)


def test_several_arrays_with_their_own_types_bounds_and_weights():
    L, point = put([0, 0, 0], "f8", grad=True), wp.zeros(1, dtype=wp.vec3, requires_grad=True)
    first, second, far = (
        put([10, 50, 400], "f8"),
        put([30, 50, 400], "f8"),
        objective_of(distance, point),
    )

    def objective():
        return [
            (3, xg.transmission_nll(L, first, 100.0)),
            (1, xg.transmission_nll(L, second, 100.0)),
            (20, far()),
        ]

    bounds = {"lower": [put([0, 1, 0], "f8"), -0.1], "upper": None}
    result = xg.minimize(objective, [L, point], **bounds, max_iterations=100)
    assert result.converged, result.message
    np.testing.assert_allclose(L.numpy(), [np.log(100 / 15), 1, 0], atol=2e-3)
    np.testing.assert_allclose(point.numpy()[0], [1, -0.1, 3], atol=2e-3)
    assert float(point.numpy()[0, 1]) >= -0.1


@pytest.mark.parametrize("validate", [True, False])
def test_a_step_out_of_the_domain_is_shortened_and_earlier_flags_survive(validate):
    workspace, n0, tried = xg.Workspace(), put([0.3], grad=True), []
    xg.transmission_nll(put([1]), put([3]), 0.0, workspace=workspace, validate=False)

    def objective():
        tried.append(n0.numpy()[0])
        return xg.transmission_nll(
            put([0]), put([0.01]), n0, workspace=workspace, validate=validate
        )

    result = xg.minimize(objective, n0, max_iterations=50)
    assert min(tried) < 0
    assert result.converged, result.message
    assert n0.numpy()[0] == pytest.approx(0.01, rel=1e-4)
    with pytest.raises(xg.NumericalError, match="reduced value"):
        workspace.check_status()


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_the_scale_of_the_loss_does_not_matter_and_runs_repeat(scale):
    counts = np.random.default_rng(0).uniform(1, 90, 70_000)
    y, seen = put(counts), set()
    for _ in range(2):
        L = wp.zeros(y.size, requires_grad=True)
        xg.minimize(lambda L=L: [(scale, xg.transmission_nll(L, y, 100.0))], L, max_iterations=90)
        seen.update(bits(L))
    assert len(seen) == 1
    np.testing.assert_allclose(L.numpy(), np.log(100 / counts), atol=2e-3)


def test_a_wrong_gradient_is_not_called_convergence():
    x = put([2.0], grad=True)
    result = xg.minimize(objective_of(misleading, x), x, max_iterations=10)
    assert (result.converged, result.iterations, x.numpy()[0]) == (False, 0, 2)
    assert "gradient may be wrong" in result.message


def test_however_it_ends_x_is_the_last_accepted_point():
    x, seen = put([-1.2, 1], "f8", grad=True), []
    evaluate = objective_of(rosenbrock, x, 1, wp.float64)

    def interrupted():
        if len(seen) == 3:
            raise KeyboardInterrupt
        return evaluate()

    with pytest.raises(KeyboardInterrupt):
        xg.minimize(
            interrupted, x, max_iterations=9, callback=lambda k, _: seen.append((k, bits(x)))
        )
    assert seen[-1] == (3, bits(x))
    stopped = xg.minimize(evaluate, x, max_iterations=9, callback=lambda *_: next(iter(())))
    assert (stopped.iterations, stopped.message) == (1, "stopped by the callback")
    limited = xg.minimize(evaluate, x, max_iterations=2)
    assert (limited.iterations, limited.converged) == (2, False)


def test_bad_input_is_named():
    x = put([-1.0], grad=True)

    def fine():
        return xg.transmission_nll(x, put([1]), 2.0)

    for objective, array, options, message in (
        (fine, put([1]), {}, "x has no .grad"),
        (fine, [x, x], {}, r"x\[0\] overlaps x\[1\]"),
        (fine, x, {"lower": 1, "upper": 0}, "lower must not exceed upper"),
        (fine, x, {"lower": [0, 0]}, "lower has 2 entries"),
        (lambda: 1.0, x, {}, "objective must return"),
        (lambda: poisoned(1), x, {}, "loss has no .grad"),
        (lambda: xg.transmit(x).T, x, {}, r"L\[0\]=-1.0"),
    ):
        with pytest.raises(xg.ContractError, match=message):
            xg.minimize(objective, array, max_iterations=1, **options)
    with pytest.raises(xg.NumericalError, match="loss of nan"):
        xg.minimize(lambda: poisoned(1, grad=True), x, max_iterations=1)
