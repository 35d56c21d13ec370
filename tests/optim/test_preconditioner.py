import numpy as np
import pytest
import warp as wp
from scipy import optimize

import xraygrad as xg
from arrays import put

SIZE, STIFFNESS = 40, 1e4
GOALS = np.sin(np.arange(SIZE) / 9)
HESSIAN = np.eye(SIZE) + STIFFNESS * np.diff(np.eye(SIZE), axis=0).T @ np.diff(np.eye(SIZE), axis=0)


@wp.kernel
def chain_of_springs(
    x: wp.array[wp.float64], goals: wp.array[wp.float64], loss: wp.array[wp.float64]
):
    for k in range(SIZE):
        stretch = x[k] - x[wp.max(k - 1, 0)]
        miss = x[k] - goals[k]
        wp.atomic_add(
            loss, 0, (miss * miss + wp.float64(STIFFNESS) * stretch * stretch) / wp.float64(2)
        )


def fitted(hessian, **options):
    x, goals, inverse = (
        put(np.ones(SIZE), "f8", grad=True),
        put(GOALS, "f8"),
        np.linalg.inv(hessian),
    )

    def objective():
        loss = put([0], "f8", grad=True)
        wp.launch(chain_of_springs, 1, [x, goals], [loss])
        return loss

    def precondition(vectors):
        (vector,) = vectors
        vector.assign(inverse @ vector.numpy())

    xg.minimize(objective, x, **{"preconditioner": precondition} | options)
    return x.numpy()


def test_the_true_inverse_gives_newtons_step_and_a_rough_one_needs_few_more():
    exact = np.linalg.solve(HESSIAN, GOALS)
    np.testing.assert_allclose(fitted(HESSIAN, max_iterations=1), exact, atol=1e-9)
    rough = 3 * HESSIAN + np.diag(np.arange(SIZE))
    np.testing.assert_allclose(fitted(rough, max_iterations=8), exact, atol=1e-6)
    assert np.abs(fitted(rough, max_iterations=8, preconditioner=None) - exact).max() > 0.1


def test_it_keeps_to_the_bounds_and_works_in_scaled_units():
    lower, root = np.where(np.arange(SIZE) % 13 == 0, 0.5, -1), np.linalg.cholesky(HESSIAN)
    exact = optimize.lsq_linear(root.T, np.linalg.solve(root, GOALS), (lower, np.inf), "bvls").x
    found = fitted(4 * HESSIAN, lower=put(lower, "f8"), scale=2.0, max_iterations=60)
    assert np.sum(exact == 0.5) > 1
    np.testing.assert_allclose(found, exact, atol=1e-5)


def test_what_cannot_be_called_is_refused():
    with pytest.raises(xg.ContractError, match="preconditioner must be a function, not ndarray"):
        fitted(HESSIAN, max_iterations=1, preconditioner=HESSIAN)
