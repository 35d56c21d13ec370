"""σA and the variance, on structure factors that are drawn from Wilson's distribution."""

import dataclasses

import gemmi
import numpy as np
import pytest

from xraygrad import crystal
from xraygrad.crystal._solve.agreement import Agreement
from xraygrad.crystal._solve.sigma_a import fit_errors

CELL, GROUP = gemmi.UnitCell(46, 41, 54, 90, 98, 90), gemmi.SpaceGroup("P 1 21 1")
HKL = gemmi.make_miller_array(CELL, GROUP, 1.25)
ONES = np.ones(len(HKL))
BLANK = crystal.Reflections(HKL, ONES, 0.1 * ONES, ONES == 0, CELL, GROUP)


def wilson_sample(rng, variance):
    real, imaginary = rng.normal(size=(2, len(HKL))) * np.sqrt(BLANK.epsilon * variance / 2)
    return np.where(BLANK.centric, 2**0.5 * real, real + 1j * imaginary)


def test_sigma_a_and_the_variance_are_recovered_without_a_free_set():
    rng = np.random.default_rng(0)
    atoms, error, mask = (wilson_sample(rng, variance) for variance in (400, 100, 0.01))
    data = dataclasses.replace(BLANK, amplitudes=np.abs(atoms + error))
    agreement = Agreement(atoms, mask, data)
    sigma_a, variance = agreement.errors
    assert np.mean(variance / data.epsilon) == pytest.approx(100, rel=0.05)
    assert np.mean(sigma_a * agreement.scale) == pytest.approx(1, rel=0.02)
    cosines = np.cos(np.angle(atoms + error) - np.angle(atoms))
    assert agreement.merit.mean() == pytest.approx(cosines.mean(), abs=0.01)


@pytest.mark.parametrize("free_count", [2000, 200, 20])
def test_the_free_set_undoes_overfitting_as_far_as_its_size_allows(free_count):
    rng = np.random.default_rng(1)
    atoms, error = wilson_sample(rng, 400), wilson_sample(rng, 100)
    free = rng.permutation(len(HKL)) < free_count
    data = dataclasses.replace(BLANK, amplitudes=np.abs(atoms + error), free=free)
    # The model has absorbed two thirds of the error in the working amplitudes.
    overfitted = np.abs(atoms) + np.where(free, 0, 2 / 3) * (data.amplitudes - np.abs(atoms))
    flattered = fit_errors(overfitted, dataclasses.replace(data, free=BLANK.free)).variance
    assert np.mean(flattered / data.epsilon) < 20
    errors = np.log(fit_errors(overfitted, data).variance / data.epsilon / 100)
    # A variance from n amplitudes is uncertain by about √(2 / n), and the correction has 4 knots.
    assert np.sqrt(np.mean(errors**2)) < 0.1 + 2 * np.sqrt(2 * 4 / free_count)


def test_a_model_that_has_nothing_to_do_with_the_data_has_little_merit():
    rng = np.random.default_rng(2)
    atoms, truth, mask = (wilson_sample(rng, variance) for variance in (400, 400, 0.01))
    data = dataclasses.replace(BLANK, amplitudes=np.abs(truth), free=rng.random(len(HKL)) < 0.05)
    assert Agreement(atoms, mask, data).merit.mean() < 0.2
