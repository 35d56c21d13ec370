import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from arrays import bits, poisoned, put
from oracles import finite_differences


@wp.kernel
def square(x: wp.array[wp.float64], y: wp.array[wp.float64]):
    y[wp.tid()] = x[wp.tid()] * x[wp.tid()]


def test_a_chain_with_user_kernels_on_both_sides_matches_finite_differences():
    y = np.array([3.0, 0, 7])

    def chain(values):
        x, n0 = put(values[:3], "f8", grad=True), put(values[3:], "f8", grad=True)
        L, removed, counts = (poisoned(3, "f8", grad=True) for _ in range(3))
        loss = poisoned(1, "f8", grad=True)
        with wp.Tape() as tape:
            wp.launch(square, 3, [x], [L])
            xg.transmit(L, n0, out_counts=counts, out_removed=removed)
            depth = xg.optical_depth_from_removed(removed)
            misfit = xg.transmission_nll(depth, put(y, "f8"), counts, exposure=L, background=n0)
            wp.launch(square, 1, [misfit], [loss])
        tape.backward(loss)
        assert not any(array.grad.numpy().any() for array in (L, removed, counts, depth, misfit))
        return loss.numpy()[0], np.concatenate([x.grad.numpy(), n0.grad.numpy()])

    values = np.array([0.5, -1.1, 0.8, 4.0])
    expected = finite_differences(lambda v: chain(v)[0], values)
    np.testing.assert_allclose(chain(values)[1], expected, rtol=1e-6)


def test_gradients_add_up_until_the_tape_is_zeroed():
    L, tape = put([0, 0], grad=True), wp.Tape()
    T = xg.transmit(L, tape=tape).T
    for expected in (-1, -2):
        tape.backward(grads={T: wp.ones(2)})
        assert L.grad.numpy().tolist() == [expected] * 2
    tape.zero()
    assert not L.grad.numpy().any()


def test_retain_grad_is_honoured():
    L, T = put([0], grad=True), wp.zeros(1, requires_grad=True, retain_grad=True)
    with wp.Tape() as tape:
        xg.transmit(L, out_T=T)
    tape.backward(T)
    assert (T.grad.numpy()[0], L.grad.numpy()[0]) == (1, -1)


@pytest.mark.parametrize("second_is_active", [True, False])
def test_only_the_last_write_of_an_output_passes_its_gradient_on(second_is_active):
    # The first call's derivative is infinite, and must not turn its zero seed into NaN.
    first, second = put([-200], grad=True), put([0], grad=second_is_active)
    out, workspace = poisoned(1, grad=True), xg.Workspace()
    with wp.Tape() as tape:
        for L in (first, second):
            xg.transmission_nll(L, put([1]), 5.0, out=out, workspace=workspace, validate=False)
    workspace.clear_status()
    tape.backward(out)
    workspace.check_status()
    assert first.grad.numpy()[0] == 0
    assert not second_is_active or second.grad.numpy()[0] == -4


def test_inputs_that_share_memory_both_get_their_gradient():
    values = np.random.default_rng(0).random(100_001)
    x = put(values, "f8", grad=True)
    with wp.Tape() as tape:
        counts = xg.transmit(x[1:], x[:-1]).counts
    tape.backward(grads={counts: wp.ones_like(counts)})
    T = np.exp(-values[1:])
    np.testing.assert_allclose(x.grad.numpy(), np.r_[T, 0] - np.r_[0, values[:-1] * T], atol=1e-14)


def test_an_empty_input_records_and_has_no_gradient():
    L, n0 = wp.zeros(0, requires_grad=True), put([2], grad=True)
    with wp.Tape() as tape:
        loss = xg.transmission_nll(L, wp.zeros(0), n0, reduction="mean")
    tape.backward(loss)
    assert (loss.numpy()[0], n0.grad.numpy()[0]) == (0, 0)


def test_a_plan_records_when_a_tape_is_active():
    L = put([0], grad=True)
    plan = xg.plan(xg.transmission_nll, L, put([1]), 5.0)
    plan.run()
    with wp.Tape() as tape:
        plan.run()
    tape.backward(plan.result)
    assert L.grad.numpy()[0] == -4


def test_what_cannot_be_recorded_is_refused_and_leaves_no_trace():
    active, constant, out = put([1], grad=True), put([1]), poisoned(1)
    one_pass = xg.plan(xg.transmission_nll, constant, constant, 1.0, out_grad_L=out)
    declared = xg.prepare_transmission(max_pixels=1)
    with wp.Tape() as tape:
        for call, message in (
            (lambda: xg.transmit(active, out_T=out), "out_T has no .grad"),
            (lambda: xg.transmit(constant, out_T=out, tape=tape), "no input is active"),
            (lambda: xg.transmit(active, tape=wp.Tape()), "not the tape that is recording"),
            (
                lambda: xg.transmit(constant, workspace=declared),
                "active_L=True, but L has no .grad",
            ),
            (lambda: xg.transmission_vjp(active, seed_T=constant, out_grad_L=out), "is recording"),
            (one_pass.run, "is recording"),
        ):
            with pytest.raises(xg.TransmissionError, match=message):
                call()
        assert not xg.transmit(constant).T.requires_grad
    assert tape.launches == []
    assert np.isnan(out.numpy()[0])


def test_a_spec_decides_which_inputs_are_active():
    spec = xg.TransmissionSpec("device-scalar", active_L=False, active_beam=True)
    L, n0 = put([0, 0], grad=True), put([3], grad=True)
    with wp.Tape() as tape:
        counts = xg.transmit(L, n0, workspace=xg.prepare_transmission(spec, max_pixels=2)).counts
    tape.backward(grads={counts: wp.ones(2)})
    assert (L.grad.numpy().tolist(), n0.grad.numpy().tolist()) == ([0, 0], [2])


def test_an_overflow_in_backward_outlasts_a_validated_call():
    workspace, L = xg.Workspace(), put([0], grad=True)
    with wp.Tape() as tape:
        counts = xg.transmit(L, 3e38, workspace=workspace).counts
    tape.backward(grads={counts: put([10])})
    xg.transmit(L, workspace=workspace)
    with pytest.raises(xg.GradientRangeError):
        workspace.check_status()


def test_access_verification_sees_our_reads_and_writes(monkeypatch):
    warnings = []
    monkeypatch.setattr(wp.config, "verify_autograd_array_access", True)
    monkeypatch.setattr("warp._src.types.log_warning", lambda text, **_: warnings.append(text))
    L, n0 = put([1], grad=True), put([2])
    for overwrite in (False, False, True):
        with wp.Tape() as tape:
            xg.transmit(put([0]), out_T=n0)
            counts = xg.transmit(L, n0).counts
            if overwrite:
                xg.transmit(put([1]), out_T=n0)
        tape.backward(counts)
        assert len(warnings) == overwrite
    assert "written to by transmit" in warnings[0]


class Model:
    """Every operator family on one tape."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.volume = put(rng.random((5, 40, 40)) / 40, grad=True)
        self.n0 = put(rng.uniform(90, 110, (5, 48)), grad=True)
        self.counts = put(rng.poisson(60, (30, 5, 48)))
        self.mask = put(rng.random((30, 5, 48)) > 0.1, bool)
        self.L = poisoned((30, 5, 48), grad=True)
        self.misfit, self.prior = poisoned(1, grad=True), poisoned(1, grad=True)
        self.geometry = xg.ParallelBeam(np.linspace(0, 3, 30), 48)

    def step(self, **options):
        options["validate"] = False
        with wp.Tape() as tape:
            xg.project(self.volume, self.geometry, out=self.L, **options)
            xg.transmission_nll(
                self.L,
                self.counts,
                self.n0,
                mask=self.mask,
                reduction="mean",
                out=self.misfit,
                **options,
            )
            xg.total_variation(self.volume, smoothing=0.01, out=self.prior, **options)
        tape.zero()
        self.misfit.grad.fill_(1.0), self.prior.grad.fill_(0.5)
        tape.backward()
        return self

    def results(self):
        wp.synchronize()
        return bits(self.misfit, self.prior, self.volume.grad, self.n0.grad)


@pytest.mark.parametrize("warm", [True, False])
def test_forward_and_backward_replay_in_a_graph(cuda, warm):
    model, other = Model(), Model()
    with wp.ScopedStream(wp.Stream(), sync_exit=True):
        options = {"workspace": xg.Workspace()} if warm else {}
        if warm:
            model.step(**options)
        with wp.ScopedCapture() as capture:
            model.step(**options)
        xg.project(wp.ones((64, 300, 300)), model.geometry, **options)  # outgrows the scratch
        for scale in (1.0, 2.0):
            for each in (model, other):
                each.volume.assign(each.volume.numpy() * scale)
            wp.capture_launch(capture.graph)
            assert model.results() == other.step().results()


def test_validation_is_refused_in_a_graph(cuda):
    L, T = put([1]), put([1])
    with wp.ScopedCapture(), pytest.raises(xg.ContractError, match="pass validate=False"):
        xg.transmit(L, out_T=T)


def test_a_side_stream_gives_the_same_bits_and_is_never_mixed_with_another(cuda):
    model, side = Model(), wp.Stream()
    workspace = xg.Workspace(stream=side)
    with wp.ScopedStream(side):
        assert xg.default_workspace().stream is side
        model.step(workspace=workspace, stream=side)
    assert model.results() == Model().step().results()
    with pytest.raises(xg.ContractError, match="not the workspace's stream"):
        xg.transmit(model.L, stream=side)
    tape = wp.Tape()
    T = xg.transmit(put([0], grad=True), workspace=workspace, tape=tape).T
    assert T.numpy()[0] == 1
    with pytest.raises(xg.ContractError, match="another stream"):
        tape.backward(T)
