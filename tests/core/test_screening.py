"""A validated call that allocates its outputs checks and computes in one pass."""

import numpy as np
import pytest
import warp as wp

import xraygrad as xg
from xraygrad._core import validation
from xraygrad._core.elementwise.operator import FEWEST_SCREENED

SHAPE = (9, FEWEST_SCREENED // 9 + 3)
#: Each call takes two arrays of this shape, one like their rows, and a mask.
CALLS = {
    "transmit": lambda a, b, row, mask, **k: xg.transmit(a, row, **k).counts,
    "transmission_nll": lambda a, b, row, mask, **k: xg.transmission_nll(a, b, row, mask=mask, **k),
    "poisson_nll": lambda a, b, row, mask, **k: xg.poisson_nll(
        a, b, weight=row, mask=mask, reduction="batch", **k
    ),
}


def inputs(**spoiled):
    rng = np.random.default_rng(0)
    arrays = {"a": rng.random(SHAPE, "f4"), "b": rng.random(SHAPE, "f4")}
    arrays |= {"row": 1 + rng.random(SHAPE[1], "f4"), "mask": np.ones(SHAPE, bool)}
    arrays["mask"][4, 100] = False
    for name, places in spoiled.items():
        for place in places:
            arrays[name][place] = np.nan
    return [wp.array(values) for values in arrays.values()]


@pytest.mark.parametrize("name", CALLS)
def test_sound_inputs_need_no_separate_check_and_give_the_same_bits(name, monkeypatch):
    arrays = inputs(b=[(4, 100)])  # It is masked.
    monkeypatch.delattr(validation.Validator, "run")
    expected = CALLS[name](*arrays, validate=False).numpy()
    np.testing.assert_array_equal(CALLS[name](*arrays).numpy(), expected)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("spoiled", "offender"),
    [
        ({"a": [(8, -1)]}, rf"\[8, {SHAPE[1] - 1}\]=nan"),
        ({"a": [(7, 5), (2, 70001)], "row": [0]}, r"\[2, 70001\]=nan"),
        ({"row": [90001, 333]}, r"\[333\]=nan"),
    ],
)
def test_the_first_offender_is_still_named_and_the_next_call_works(name, spoiled, offender):
    with pytest.raises(xg.ContractError, match=offender):
        CALLS[name](*inputs(**spoiled))
    assert np.isfinite(CALLS[name](*inputs()).numpy()).all()


def test_an_output_of_the_callers_is_left_alone():
    out = wp.full(SHAPE, 7.0)
    with pytest.raises(xg.ContractError):
        xg.transmit(inputs(a=[(8, -1)])[0], out_T=out)
    assert (out.numpy() == 7).all()


def test_a_sum_that_overflows_still_raises():
    with pytest.raises(xg.NumericalError):
        xg.mse(wp.full(SHAPE, 1e18), wp.zeros(SHAPE), reduction="sum")
