import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import bits, put
from xraygrad._optim.lbfgs import Vectors


def least_squares(x, target, variance):
    loss = xg.plan(xg.gaussian_nll, x, target, variance, eps=1e-30, out=put([0], "f8", grad=True))
    return loss.run


class CountingAllocator:
    """Wraps a device's allocator, and notes the most bytes that were in use at once."""

    def __init__(self, allocator):
        self.allocator, self.sizes, self.peak = allocator, {}, 0

    def __getattr__(self, name):
        return getattr(self.allocator, name)

    def allocate(self, size, *arguments, **keywords):
        address = self.allocator.allocate(size, *arguments, **keywords)
        self.sizes[address] = size
        self.peak = max(self.peak, sum(self.sizes.values()))
        return address

    def deallocate(self, address, *arguments, **keywords):
        self.sizes.pop(address, None)
        self.allocator.deallocate(address, *arguments, **keywords)


@pytest.mark.parametrize(("history", "vectors"), [(1, 5), (3, 9), (8, 19)])
def test_it_allocates_three_vectors_and_two_for_each_step(history, vectors, device, monkeypatch):
    rng, size = np.random.default_rng(0), 2**15
    x, scale, lower = wp.zeros(size, requires_grad=True), wp.full(size, 2.0), wp.full(size, -1.0)
    objective = least_squares(x, put(rng.normal(size=size)), put(rng.uniform(1, 1e3, size)))
    counting, own = CountingAllocator(device.get_allocator()), type(device).get_allocator
    monkeypatch.setattr(
        type(device),
        "get_allocator",
        lambda self, *a, **k: counting if self == device else own(self, *a, **k),
    )
    result = xg.minimize(objective, x, lower=lower, max_iterations=12, history=history, scale=scale)
    assert result.iterations == 12
    assert vectors * 4 * size <= counting.peak < vectors * 4 * size + 1024
    assert not counting.sizes


def test_a_step_is_that_of_textbook_lbfgs_with_this_history_and_scale():
    rng, points = np.random.default_rng(1), [np.zeros(30)]
    target, variance, scale = rng.normal(size=30), rng.uniform(1, 50, 30), rng.uniform(1, 3, 30)
    x = put(points[0], "f8", grad=True)
    xg.minimize(
        least_squares(x, put(target, "f8"), put(variance, "f8")),
        x,
        max_iterations=7,
        history=2,
        scale=put(scale, "f8"),
        callback=lambda *_: points.append(x.numpy().copy()),
    )
    steps = np.diff(points, axis=0)
    changes = steps / variance
    inverse = np.diag(scale**2) * (steps[5] @ changes[5]) / np.sum((scale * changes[5]) ** 2)
    for s, y in zip(steps[4:6], changes[4:6], strict=True):
        turn = np.eye(30) - np.outer(s, y) / (s @ y)
        inverse = turn @ inverse @ turn.T + np.outer(s, s) / (s @ y)
    expected = inverse @ ((target - points[6]) / variance)
    np.testing.assert_allclose(*(v / np.linalg.norm(v) for v in (steps[6], expected)), atol=1e-10)


def test_a_scale_solves_what_is_badly_scaled_for_any_mix_of_arrays_numbers_and_none():
    rng = np.random.default_rng(2)
    units = [10 ** rng.uniform(-4, 4, 50), np.full(3, 1e-3), np.ones(2)]
    targets = [unit * rng.normal(size=unit.size) for unit in units]

    def error(**options):
        x = [put(0 * unit, "f8", grad=True) for unit in units]
        terms = [
            least_squares(a, put(target, "f8"), put(unit**2, "f8"))
            for a, target, unit in zip(x, targets, units, strict=True)
        ]
        objective = lambda: [(len(a), term()) for a, term in zip(x, terms, strict=True)]  # noqa: E731
        xg.minimize(objective, x, lower=[0.0, None, None], max_iterations=10, **options)
        found, best = (
            np.concatenate(parts)
            for parts in ([a.numpy() for a in x], [targets[0].clip(0), *targets[1:]])
        )
        return np.abs((found - best) / np.concatenate(units)).max()

    assert error(scale=[put(units[0], "f8"), 1e-3, None]) < 1e-6 < 0.5 < error()


def test_a_scale_of_one_changes_no_bit():
    rng, seen = np.random.default_rng(3), set()
    target, variance = put(rng.normal(size=99)), put(rng.uniform(1, 50, 99))
    for scale in (None, 1, wp.ones(99)):
        x = put(np.zeros(99), grad=True)
        x.grad.fill_(np.nan)  # What it held before is of no account.
        xg.minimize(least_squares(x, target, variance), x, max_iterations=5, scale=scale)
        seen.update(bits(x))
    assert len(seen) == 1


def test_an_interruption_while_a_step_is_accepted_leaves_one_whole_point(monkeypatch):
    def fit(iterations):
        xg.minimize(lambda: xg.mse(*x), x, max_iterations=iterations)

    def interrupted(self, formula, part, values, *sums):
        if "s" in values and part == 1:
            raise KeyboardInterrupt
        run(self, formula, part, values, *sums)

    x, run = [put([1, 2], grad=True), put([5, 3], grad=True)], Vectors._run
    fit(1)
    expected, x = bits(*x), [put([1, 2], grad=True), put([5, 3], grad=True)]
    monkeypatch.setattr(Vectors, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(5)
    assert bits(*x) == expected


def test_a_bad_history_or_scale_is_named_and_leaves_x_alone():
    x = put([[1, 2], [3, 4]], grad=True)
    for options, message in (
        ({"history": 0}, "history=0 must be from 1"),
        ({"history": 2.5}, "history must be a whole number"),
        ({"scale": 0}, "scale=0.0 must be"),
        ({"scale": [np.nan]}, r"scale\[0\]=nan must be"),
        ({"scale": [1, 1]}, "scale has 2 entries"),
        ({"scale": np.ones((2, 2))}, "scale must be a number or a Warp array, not ndarray"),
        ({"scale": put([1])}, r"scale has shape \(1,\)"),
        ({"scale": put(np.ones((2, 2)), "f8")}, "scale has dtype"),
        ({"scale": put([[1, 1], [-1, 0]])}, r"scale\[1, 0\]=-1.0 must be"),
        ({"scale": put([[1, np.inf], [1, 1]])}, r"scale\[0, 1\]=inf must be"),
        ({"scale": x}, "scale overlaps x"),
    ):
        with pytest.raises(xg.ContractError, match=message):
            xg.minimize(lambda: xg.mse(x, x), x, lower=9, max_iterations=1, **options)
    assert x.numpy().tolist() == [[1, 2], [3, 4]]
