"""Random graphs of operators and users' kernels on one tape, against finite differences."""

import numpy as np
import warp as wp
from hypothesis import given, settings
from hypothesis import strategies as st

import xraygrad as xg
from arrays import put
from framework_cases import diffraction

DOUBLES = wp.array[wp.float64]
TOPOLOGY_ROWS = [[0, 1, 2, 3], [1, 2, 3, 0], [0, 2, 1, 3]] * 4


@wp.kernel
def blend(a: DOUBLES, b: DOUBLES, out: DOUBLES):
    k = wp.tid()
    out[k] = wp.float64(0.5) + wp.float64(0.4) * wp.sin(a[k % a.shape[0]] + b[(k + 1) % b.shape[0]])


@wp.kernel
def blend_singles(a: wp.array[float], b: wp.array[float], out: wp.array[float]):
    k = wp.tid()
    out[k] = 1.0 + 0.5 * wp.sin(0.2 * a[k % a.shape[0]] + 0.1 * b[k % b.shape[0]])


def mixed(a, b, size=12):
    """A user's kernel, which also brings any result back into every operator's domain."""
    out = wp.zeros(size, dtype=a.dtype, requires_grad=True)
    wp.launch(
        blend if a.dtype is wp.float64 else blend_singles, size, [a.flatten(), b.flatten()], [out]
    )
    return out


def torsions(x):
    return x.reshape((4, 3)), xg.Topology(TOPOLOGY_ROWS, 4)


STEPS = [
    lambda a, b: xg.transmit(a, b).counts,
    lambda a, b: xg.transmit(a.reshape((3, 4)), b[2:6]).counts,
    lambda a, b: xg.optical_depth_from_removed(a),
    lambda a, b: xg.transmission_nll(a, put(np.arange(12) % 3, "f8"), b, background=a[:1]),
    lambda a, b: xg.transmit_spectral(a.reshape((3, 4)), b[:4], b.reshape((3, 4)), logged=True),
    lambda a, b: xg.mse(a, b),
    lambda a, b: xg.mse(a[1:], a[:-1], reduction="none"),
    lambda a, b: xg.bce(a, b, reduction="none"),
    lambda a, b: xg.gaussian_nll(a, b, a, reduction="sum"),
    lambda a, b: xg.chiral_nll(*torsions(a), 0.1, 1.0, reduction="none"),
    lambda a, b: xg.structure_factors(a[:6].reshape((2, 3)), b[:2], b[1:3], diffraction()),
]
SHAPE = (4, 8, 8)
SINGLE_STEPS = [
    lambda v, p: xg.project(v, xg.ParallelBeam([0.3, 1.2, 2.0], 9)),
    lambda v, p: xg.backproject(v, xg.ParallelBeam([0.1, 0.9, 2.0, 2.6], 8), shape=(8, 5, 5)),
    lambda v, p: xg.project(
        v, xg.ConeBeam([0.3, 2], 6, 9, source_to_axis=20, source_to_detector=30), pose=p
    ),
    lambda v, p: xg.total_variation(v, smoothing=30.0),
    lambda v, p: xg.transmit(v, 3.0).counts,
]
LINKS = st.lists(st.tuples(*[st.integers(0, 54)] * 3), min_size=1, max_size=6)


def check(evaluate, start, dtype, step, tolerance):
    """Along a direction in all the inputs, and twice, since a tape must leave nothing behind."""
    rng, inputs = np.random.default_rng(0), [put(x, dtype, grad=True) for x in start]
    with wp.Tape() as tape:
        out = evaluate(*inputs)
    seed, changes = rng.uniform(1, 2, out.shape), [rng.uniform(0, 1, x.shape) for x in start]
    up, down = (
        evaluate(*(put(x + h * d, dtype) for x, d in zip(start, changes, strict=True))).numpy()
        for h in (step, -step)
    )
    slopes = seed * (up.astype("f8") - down) / (2 * step)
    for _ in range(2):
        tape.backward(grads={out: put(seed, dtype)})
        got = sum(np.vdot(x.grad.numpy(), d) for x, d in zip(inputs, changes, strict=True))
        assert abs(got - slopes.sum()) <= tolerance * (np.abs(slopes).sum() + 0.01)
        tape.zero()


@settings(max_examples=60)
@given(links=LINKS)
def test_graphs_in_float64(links):
    def evaluate(*nodes):
        nodes = list(nodes)
        for step, first, second in links:
            a, b = nodes[-1 - first % 2], nodes[second % len(nodes)]
            nodes.append(mixed(STEPS[step % len(STEPS)](a, b), nodes[-1]))
        return nodes[-1]

    check(evaluate, np.random.default_rng(1).uniform(0.1, 0.9, (2, 12)), "f8", 1e-7, 1e-5)


@given(links=LINKS)
def test_graphs_through_the_projectors(links):
    def evaluate(volume):
        nodes, pose = [volume], put([0.1, 0.2, 0.3, 0.4, 0, 0])
        for step, first, _ in links[:4]:
            result = SINGLE_STEPS[step % len(SINGLE_STEPS)](nodes[-1].reshape(SHAPE), pose)
            nodes.append(mixed(result, nodes[first % len(nodes)], volume.size))
        return nodes[-1]

    check(evaluate, np.random.default_rng(1).uniform(0.5, 1.5, (1, 256)), "f4", 1e-2, 5e-3)
