"""The fit of a model's structure factors to the data: bulk solvent, scale and σA.

Everything here is fitted to the working reflections alone.

References:
    J.-S. Jiang and A. T. Brünger, J. Mol. Biol. 243 (1994) 100, for the flat bulk solvent.
    R. J. Read, Acta Cryst. A42 (1986) 140, for σA.
"""

from typing import Any

import gemmi
import numpy as np
from scipy import special

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._intensities import interpolate_shells, shell_means, shells_of
from xraygrad.crystal._model import Complexes, Floats, Mask, Model
from xraygrad.crystal._reflections import Reflections


def _solvent_mask(model: Model, data: Reflections) -> Complexes:
    """Return the structure factors of the solvent mask, which is 1 wherever there is no atom."""
    grid, d_min = gemmi.FloatGrid(), 0.5 / np.sqrt(data._squares.max())
    grid.setup_from(model.structure, spacing=min(0.6, d_min / 2.1))
    masker = gemmi.SolventMasker(gemmi.AtomicRadiiSet.Refmac)
    masker.put_mask_on_float_grid(grid, model.structure[0])
    transform = gemmi.transform_map_to_f_phi(grid, half_l=True)
    return np.array(transform.get_value_by_hkl(data.hkl), complex)


def _fit_scaling(f_atoms: Complexes, f_mask: Complexes, data: Reflections) -> gemmi.Scaling:
    """Fit an anisotropic overall scale, and the bulk solvent's k_sol and B_sol."""
    rows = np.flatnonzero(~data.free)
    rows = rows[np.lexsort(data.hkl[rows].T[::-1])]  # gemmi needs them sorted by index
    lattice = data.cell, data.space_group, data.hkl[rows]
    measured = np.column_stack([data.amplitudes, data.sigmas])[rows].astype(np.float32)
    calculated = gemmi.ComplexAsuData(*lattice, f_atoms[rows].astype(np.complex64))
    solvent = gemmi.ComplexAsuData(*lattice, f_mask[rows].astype(np.complex64))
    # With almost no solvent its parameters are undetermined, so the second attempt leaves it out.
    for use_solvent, k_sol in ((True, 0.35), (False, 0.0)):
        scaling = gemmi.Scaling(data.cell, data.space_group)
        scaling.use_solvent, scaling.k_sol = use_solvent, k_sol
        scaling.prepare_points(calculated, gemmi.ValueSigmaAsuData(*lattice, measured), solvent)
        scaling.fit_isotropic_b_approximately()
        try:
            scaling.fit_parameters()
        except RuntimeError:
            continue
        if 0 <= scaling.k_sol < 1 and 0 < scaling.b_sol < 500 and np.isfinite(scaling.k_overall):
            return scaling
    raise CrystalError("the model cannot be scaled to the data: do they belong together?")


class Agreement:
    """A model's structure factors on the data's scale, and the error to expect of them.

    The true structure factor is modelled as ``sigma_a·f_model`` plus a Gaussian error. Every
    attribute has one value for each reflection.
    """

    def __init__(self, model: Model, f_atoms: Complexes, data: Reflections) -> None:
        self._data, f_mask = data, _solvent_mask(model, data)
        scaling = _fit_scaling(f_atoms, f_mask, data)
        #: The overall scale, from electrons to the data's unit.
        self.scale = np.array(scaling.get_overall_scale_factor(data.hkl))
        #: The bulk solvent's structure factors, in electrons.
        self.f_solvent = scaling.k_sol * np.exp(-scaling.b_sol * data._squares) * f_mask
        #: The model's structure factors, in the data's unit.
        self.f_model = self.scale * (f_atoms + self.f_solvent)
        #: σA in the form for amplitudes that are not normalised (Luzzati's D), and the variance of
        #: the model's and the measurement's errors together.
        self.sigma_a, self.variance = self._fit_sigma_a()

    def r_factor(self, rows: Mask) -> float | None:
        """Return Σ|F_obs - F_model| / ΣF_obs over some reflections, or None if there are none."""
        observed = self._data.amplitudes[rows]
        misfit = np.abs(observed - np.abs(self.f_model[rows]))
        return float(misfit.sum() / observed.sum()) if observed.any() else None

    def figure_of_merit(self) -> Floats:
        """Return each reflection's figure of merit m, the expected cosine of its phase error."""
        x = self._data.amplitudes * self.sigma_a * np.abs(self.f_model) / self.variance
        return _figure_of_merit(x, self._data._centric)

    def _fit_sigma_a(self) -> tuple[Floats, Floats]:
        """Fit σA and the variance in each shell by maximum likelihood, and interpolate them.

        This is expectation-maximisation, with the phases as the unknowns.
        """
        data, rows = self._data, ~self._data.free
        observed, modelled = data.amplitudes[rows], np.abs(self.f_model[rows])
        epsilon, centric = data._epsilon[rows], data._centric[rows]
        # An acentric variance is shared by two components, and a sigma describes only one of them.
        measurement_variance = (2 - data._centric) * data.sigmas**2
        shell = shells_of(data._squares[rows], min_size=200, max_shells=30)

        def sums(values: Floats) -> Any:
            return np.bincount(shell, values)

        def slope(products: Floats, squares: Floats) -> Floats:
            """Return each shell's least-squares slope, kept positive."""
            return np.maximum(sums(products) / (sums(squares) + tiny), 1e-3)

        counts, tiny = np.bincount(shell), np.finfo(np.float32).tiny
        floor = 1e-6 * sums(observed**2 / epsilon) / counts + tiny
        # Start from the fit that takes the model's phases to be right.
        sigma_a = slope(observed * modelled / epsilon, modelled**2 / epsilon)
        residuals = observed - sigma_a[shell] * modelled
        model_variance = floor + 2 * sums(residuals**2 / epsilon) / counts
        for _ in range(15):
            variance = epsilon * model_variance[shell] + measurement_variance[rows]
            m = _figure_of_merit(observed * sigma_a[shell] * modelled / variance, centric)
            in_phase = observed * m  # the expected component of F_obs along the model's phase
            weight = (2 - centric) / variance
            sigma_a = slope(weight * in_phase * modelled, weight * modelled**2)
            expected = sigma_a[shell] * modelled
            excess = observed**2 - 2 * in_phase * expected + expected**2 - variance
            weight *= epsilon / variance
            model_variance += sums(weight * excess) / sums(weight * epsilon)
            model_variance = np.maximum(model_variance, floor)
        centres = shell_means(shell, data._squares[rows])
        sigma_a = interpolate_shells(data._squares, centres, sigma_a)
        model_variance = interpolate_shells(data._squares, centres, model_variance)
        return sigma_a, data._epsilon * model_variance + measurement_variance


def _figure_of_merit(x: Floats, centric: Mask) -> Floats:
    """Return m, given x = F_obs·σA·F_model / variance."""
    return np.where(centric, np.tanh(x), special.i1e(2 * x) / special.i0e(2 * x))
