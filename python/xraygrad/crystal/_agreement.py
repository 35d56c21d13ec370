"""How a model's structure factors compare with the data: solvent, scale and expected error.

Everything here is fitted to the working reflections alone.
"""

from typing import Any

import gemmi
import numpy as np
import numpy.typing as npt
from scipy import special

from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._intensities import across_shells, shells_of
from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._reflections import Reflections

Complexes = npt.NDArray[np.complex128]


def _solvent_mask(model: Model, data: Reflections) -> Complexes:
    """The structure factors of the space that no atom fills."""
    grid, finest = gemmi.FloatGrid(), 0.5 / np.sqrt(data._squares.max())
    grid.setup_from(model.structure, spacing=min(0.6, finest / 2.1))
    gemmi.SolventMasker(gemmi.AtomicRadiiSet.Refmac).put_mask_on_float_grid(
        grid, model.structure[0]
    )
    return np.array(
        gemmi.transform_map_to_f_phi(grid, half_l=True).get_value_by_hkl(data.hkl), complex
    )


def _scaling(atoms: Complexes, mask: Complexes, data: Reflections) -> gemmi.Scaling:
    rows = np.flatnonzero(~data.free)
    rows = rows[np.lexsort(data.hkl[rows].T[::-1])]  # gemmi walks its three lists in step
    lattice = data.cell, data.space_group, data.hkl[rows]
    measured = np.column_stack([data.amplitudes, data.sigmas])[rows].astype(np.float32)
    calculated, solvent = (
        gemmi.ComplexAsuData(*lattice, f[rows].astype(np.complex64)) for f in (atoms, mask)
    )
    for use_solvent in (True, False):  # a crystal with next to no solvent leaves its terms adrift
        scaling = gemmi.Scaling(data.cell, data.space_group)
        scaling.use_solvent, scaling.k_sol = use_solvent, 0.35 * use_solvent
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
    """A model's structure factors on the data's scale, and the error to expect of them."""

    def __init__(self, model: Model, atoms: Complexes, data: Reflections) -> None:
        self._data, mask = data, _solvent_mask(model, data)
        scaling = _scaling(atoms, mask, data)
        #: The model's total is ``scale·(atoms + solvent)``.
        self.scale = np.array(scaling.get_overall_scale_factor(data.hkl))
        self.solvent = scaling.k_sol * np.exp(-scaling.b_sol * data._squares) * mask
        self.total = self.scale * (atoms + self.solvent)
        #: The truth is taken to be ``trust·total``, plus a Gaussian error of this variance.
        self.trust, self.variance = self._errors()

    def r_factor(self, rows: npt.NDArray[np.bool_]) -> float | None:
        """Σ|F_obs - F_model| / ΣF_obs, or None over no reflections."""
        observed = self._data.amplitudes[rows]
        misfit = np.abs(observed - np.abs(self.total[rows]))
        return float(misfit.sum() / observed.sum()) if observed.any() else None

    def merit(self) -> Floats:
        """The expected cosine of each phase's error."""
        x = self._data.amplitudes * self.trust * np.abs(self.total) / self.variance
        return _merit(x, self._data._centric)

    def _errors(self) -> tuple[Floats, Floats]:
        """Maximise the likelihood in each shell, by expectation and maximisation."""
        data, rows = self._data, ~self._data.free
        observed, modelled = data.amplitudes[rows], np.abs(self.total[rows])
        epsilon, centric = data._epsilon[rows], data._centric[rows]
        measuring = (2 - data._centric) * data.sigmas**2  # a sigma acts along one line of two
        shell = shells_of(data._squares[rows], 200, 30)

        def sums(values: Floats) -> Any:
            return np.bincount(shell, values)

        counts, tiny = np.bincount(shell), np.finfo(np.float32).tiny
        floor = 1e-6 * sums(observed**2 / epsilon) / counts + tiny
        trust = np.maximum(
            sums(observed * modelled / epsilon) / (sums(modelled**2 / epsilon) + tiny), 1e-3
        )
        error = floor + 2 * sums((observed - trust[shell] * modelled) ** 2 / epsilon) / counts
        for _ in range(15):
            variance = epsilon * error[shell] + measuring[rows]
            aligned = observed * _merit(observed * trust[shell] * modelled / variance, centric)
            weight = (2 - centric) / variance
            trust = np.maximum(
                sums(weight * aligned * modelled) / (sums(weight * modelled**2) + tiny), 1e-3
            )
            expected = trust[shell] * modelled
            excess = observed**2 - 2 * aligned * expected + expected**2 - variance
            weight *= epsilon / variance
            error = np.maximum(error + sums(weight * excess) / sums(weight * epsilon), floor)
        centres = sums(data._squares[rows]) / counts
        trust, error = (across_shells(data._squares, centres, x) for x in (trust, error))
        return trust, data._epsilon * error + measuring


def _merit(x: Floats, centric: npt.NDArray[np.bool_]) -> Floats:
    return np.where(centric, np.tanh(x), special.i1e(2 * x) / special.i0e(2 * x))
