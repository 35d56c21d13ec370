"""What minimize notices in an objective's first evaluation, and what it must let through."""

import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import put

Floats = wp.array[float]


@wp.struct
class Pair:
    source: Floats
    target: Floats
    factor: float


@wp.kernel
def scaled(source: Floats, factor: float, target: Floats):
    i = wp.tid()
    target[i] = factor * source[i]


@wp.kernel
def scaled_pair(pair: Pair):
    i = wp.tid()
    if i < pair.source.shape[0]:
        pair.target[i] = pair.factor * pair.source[i]


@wp.func
def copy_element(source: Floats, target: Floats, i: int):
    target[i] = source[i]


@wp.kernel
def through_a_function(source: Floats, target: Floats):
    copy_element(source, target, wp.tid())


@wp.kernel(enable_backward=False)
def forward_only(source: Floats, target: Floats):
    target[wp.tid()] = source[wp.tid()]


@wp.kernel
def scaled_into(source: Floats, factor: float, start: int, target: Floats):
    i = wp.tid()
    target[start + i] = factor * source[i]


@wp.kernel
def add_squares(values: Floats, weights: Floats, centre: float, loss: Floats):
    i = wp.tid()
    miss = values[i] - centre
    wp.atomic_add(loss, 0, weights[i] * miss * miss)


@wp.kernel
def added(a: Floats, b: Floats, total: Floats):
    i = wp.tid()
    total[i] = a[i] + b[i]


@wp.kernel
def summaries(x: Floats, copy: Floats, mask: wp.array[wp.bool], step: Floats, ones: Floats):
    i = wp.tid()
    copy[i] = x[i]
    mask[i] = x[i] > -100.0
    step[i] = wp.where(x[i] > -100.0, 1.0, 0.0)
    ones[i] = 1.0


def new(size=2, grad=True):
    return wp.zeros(size, requires_grad=grad)


def launch(kernel, *arguments):
    """Launch with every argument among the inputs, and return the last."""
    wp.launch(kernel, 2 if kernel is not added else arguments[0].size, arguments)
    return arguments[-1]


def miss(values, centre, **options):
    return xg.mse(values, wp.full(values.shape, float(centre)), **options)


def squares(values, centre, loss=None, weights=None):
    loss = new(1) if loss is None else loss
    loss.zero_()
    return launch(add_squares, values, weights or wp.ones(2), float(centre), loss)


def fit(objective, start=0.5):
    x = put([start, start], grad=True)
    result = xg.minimize(lambda: objective(x), x, max_iterations=30)
    assert result.converged, result.message
    return x.numpy()


def one_out(x):
    out = new(1)
    return [(1, miss(x, 1, out=out)), (3, miss(x, 5, out=out))]


def two_views_of_one_out(x):
    out = new(3)
    first = miss(x, 1, out=out[1:2])
    assert first.numpy()[0] >= 0
    return [(1, first), (3, miss(x, 5, out=out[1:][:1]))]


def one_out_summed_by_a_kernel(x):
    out = new(1)
    return launch(added, miss(x, 1, out=out), miss(x, 5, out=out), new(1))


def one_loss_for_two_kernels(x):
    out = new(1)
    return [(1, squares(x, 1, out)), (3, squares(x, 5, out))]


def spectra(x, out):
    for mu in (1, 2):
        yield xg.transmit_spectral(x, put([1]), put([mu]), logged=True, out=out)


def one_depth_used_in_turn(x):
    return [(1, xg.transmission_nll(L, put([3, 3]), 9.0)) for L in spectra(x, new())]


def one_depth_used_afterwards(x):
    return [(1, xg.transmission_nll(L, put([3, 3]), 9.0)) for L in list(spectra(x, new()))]


def overlapping_views(x):
    both = new(3)
    return [(1, miss(xg.transmit(x, out_T=part).T, 0.5)) for part in (both[:2], both[1:])]


def kernels_write_and_read(x):
    buffer = new()
    return [(1, squares(launch(scaled, x, factor, buffer), 1)) for factor in (1.0, 2.0)]


def a_constant_is_replaced(x):
    target = put([1, 1])
    first = xg.mse(x, target)
    target.assign([5, 5])
    return [(1, first), (3, xg.mse(x, target))]


def a_struct_is_written(x):
    pair = Pair()
    pair.source, pair.target, pair.factor = x, launch(scaled, x, 1.0, new()), 2.0
    loss = miss(pair.target, 1)
    wp.launch(scaled_pair, 2, [pair])
    return loss


OVERWRITTEN = {
    one_out: r"out of mse \(call 2\) overwrote out of mse, so the loss of term 0 and",
    two_views_of_one_out: r"out of mse \(call 2\) overwrote out of mse,",
    one_out_summed_by_a_kernel: "so a of the kernel added and b of the kernel added both",
    one_loss_for_two_kernels: "overwrote loss of the kernel add_squares,",
    one_depth_used_in_turn: r"out of transmit_spectral \(call 2\) overwrote L of transmission_nll,",
    one_depth_used_afterwards: r"\(call 2\) overwrote out of transmit_spectral, so L of",
    overlapping_views: r"out_T of transmit \(call 2\) overwrote input of mse, which held out_T",
    kernels_write_and_read: r"scaled \(call 2\) overwrote values of the kernel add_squares",
    a_constant_is_replaced: "a copy.* overwrote target of mse",
    a_struct_is_written: "pair.target of the kernel scaled_pair overwrote input of mse",
}


@pytest.mark.parametrize("objective", OVERWRITTEN, ids=lambda f: f.__name__)
def test_an_overwritten_array_is_named(objective):
    copy = wp.copy
    with pytest.raises(xg.ContractError, match=OVERWRITTEN[objective]):
        fit(objective, start=0.0)  # Here the two results are equal, so values would not show it.
    assert wp.copy is copy


def copied_in_part(x):
    padded = new(5, grad=False)
    wp.copy(padded, x, 3, 1, 1)
    return padded[3:]


def given_as_an_output(x):
    wp.launch(through_a_function, 2, [x], [target := new(grad=False)])
    return target


CUTS = {
    "target of the kernel scaled has no .grad": lambda x: launch(scaled, x, 1.0, new(grad=False)),
    "the kernel scaled has no .grad": lambda x: launch(
        scaled, xg.transmit(launch(scaled, x, 1.0, new(grad=False))[:]).T, 1.0, new()
    ),
    "the result of a copy has no .grad": lambda x: wp.clone(x, requires_grad=False)[1:],
    "of a copy has no .grad": copied_in_part,
    "through_a_function has no .grad": given_as_an_output,
    "enable_backward=False": lambda x: launch(forward_only, x, new()),
    "input of mse .* does not share the .grad of x": lambda x: wp.array(
        ptr=x.ptr, dtype=float, shape=2
    ),
}


@pytest.mark.parametrize("cause", CUTS)
def test_a_term_that_is_cut_off_is_named(cause):
    message = rf"term 1 of the objective \(out of mse \(call 2\)\) depends on x, but .*{cause}"
    with pytest.raises(xg.ContractError, match=message):
        fit(lambda x: [(1, miss(x, 1)), (3, miss(CUTS[cause](x), 5))])


def test_a_cut_is_found_in_a_kernels_loss_in_a_sum_of_losses_and_for_one_array_of_several():
    def cut(x):
        return launch(scaled, x, 1.0, new(grad=False))

    with pytest.raises(xg.ContractError, match=r"term 0 .* loss of the kernel add_squares has no"):
        fit(lambda x: [(1, squares(x, 5, new(1, grad=False))), (1, miss(x, 1))])
    with pytest.raises(xg.ContractError, match="mse, in term 0 of the objective, depends on x"):
        fit(lambda x: launch(added, miss(cut(x), 5), miss(x, 1), new(1)))
    a, b = new(), new()
    with pytest.raises(xg.ContractError, match=r"term 1 .* depends on x\[1\]"):
        xg.minimize(lambda: [(1, miss(b, 1)), (1, xg.mse(a, cut(b)))], [a, b], max_iterations=1)


def constants_computed_from_x(x):
    copy, step, ones, mask = new(grad=False), new(grad=False), new(grad=False), put([0, 0], bool)
    launch(summaries, x, copy, mask, step, ones)
    floor = xg.sigma_floor(copy)
    return [
        (1, miss(x, 4, mask=mask)),
        (1, miss(put([1, 2]), 0, mask=mask)),
        (1, miss(step, 0)),
        (1, miss(ones, 0)),
        (1, xg.gaussian_xray_nll(ones, ones, ones, sigma_floor=floor)),
        (0, miss(copy, 0)),
    ]


def a_weight_computed_from_x(x):
    weights = xg.transmit(launch(scaled, x, 0.01, new(grad=False)), allow_negative=True).T
    return squares(x, 4, weights=weights)


def one_loss_listed_twice(x):
    loss, plan = miss(x, 5), xg.plan(xg.mse, x, put([1, 1]))
    return [(1, loss), (2, loss[:1]), (0.5, plan.run()), (0.5, plan.run())]


def each_loss_is_copied_out(x):
    out = new(1)
    return [(w, wp.clone(miss(x, centre, out=out))) for w, centre in ((1, 1), (3, 5))]


def a_result_is_only_looked_at(x):
    out, buffer = new(1), launch(scaled, x, 2.0, new())
    assert np.isfinite(buffer.numpy()).all()
    miss(buffer, 0, out=out)
    launch(scaled, x, 1.0, buffer)
    return [(1, miss(buffer, 1, out=out)), (3, miss(buffer, 5))]


def the_same_values_are_written_again(x):
    buffer = new()
    return [
        (w, miss(launch(scaled, wp.clone(x), 1.0, buffer), centre))
        for w, centre in ((1, 1), (3, 5))
    ]


def linear_steps_share_a_buffer(x):
    buffer, view = new(), xg.ParallelBeam([0.0], 2)
    linear = [
        lambda: launch(scaled, buffer, 1.0, new()),
        lambda: xg.project(buffer.reshape((1, 1, 2)), view),
        lambda: xg.transmit(new(grad=False), buffer, validate=False).counts,
        lambda: launch(
            scaled, xg.transmit(buffer, out_log_T=new(), validate=False).log_T, -1.0, new()
        ),
    ]
    terms = []
    for factor, step in enumerate(linear, 1):
        launch(scaled, x, float(factor), buffer)
        terms.append((1, miss(step(), 4 * factor)))
    buffer.zero_()
    return terms


def parts_of_one_buffer(x):
    both, terms = new(4), []
    for w, centre, start in ((1, 1, 0), (3, 10, 2)):
        launch(scaled_into, x, 1.0 + start / 2, start, both)
        terms.append((w / (1 + start / 2) ** 2, miss(both[start : start + 2], centre)))
    return terms


def interleaved_columns(x):
    table = wp.ones((2, 2))
    launch(scaled, x, 1.0, table[:, 0])
    return [(1, miss(x, 4)), (1, squares(table[:, 1], 0))]


def a_function_carries_the_gradient(x):
    return squares(launch(added, launch(through_a_function, x, new()), new(), new()), 4)


@pytest.mark.parametrize(
    "objective",
    [
        constants_computed_from_x,
        a_weight_computed_from_x,
        one_loss_listed_twice,
        each_loss_is_copied_out,
        a_result_is_only_looked_at,
        the_same_values_are_written_again,
        linear_steps_share_a_buffer,
        parts_of_one_buffer,
        interleaved_columns,
        a_function_carries_the_gradient,
    ],
    ids=lambda f: f.__name__,
)
def test_what_is_sound_is_let_through(objective):
    x = put([0.5, 0.5], grad=True)
    xg.minimize(lambda: objective(x), x, max_iterations=30)
    np.testing.assert_allclose(x.numpy(), 4, atol=5e-3)


def test_a_variance_computed_from_another_unknown_is_a_weight():
    a, b = new(), put([1, 2], grad=True)

    def objective():
        variance = wp.clone(b, requires_grad=False)
        return [(1, xg.gaussian_nll(a, put([4, 4]), variance)), (1, xg.mse(b, put([1, 2])))]

    xg.minimize(objective, [a, b], max_iterations=30)
    np.testing.assert_allclose(a.numpy(), 4, atol=5e-3)
