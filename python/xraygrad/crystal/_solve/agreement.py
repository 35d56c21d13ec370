"""The fit of a model's structure factors to the data: bulk solvent, scale and σA.

The solvent and the scale are fitted to the working reflections alone.

References:
    J.-S. Jiang and A. T. Brünger, J. Mol. Biol. 243 (1994) 100, for the flat bulk solvent.
    R. J. Read, Acta Cryst. A42 (1986) 140, for the map coefficients.
"""

from functools import cached_property

import gemmi
import numpy as np
from scipy import fft

from xraygrad._util.threads import cpu_threads
from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._model import Complexes, Floats, Mask, Model
from xraygrad.crystal._reflections import Reflections
from xraygrad.crystal._solve.sigma_a import Errors, figure_of_merit, fit_errors


def solvent_mask(model: Model, xyz: Floats, occupancies: Floats, data: Reflections) -> Complexes:
    """Return the structure factors of the solvent mask, which is 1 wherever there is no atom."""
    structure, heavy = model.structure.clone(), ~model._hydrogen
    structure.remove_hydrogens()
    values = zip(structure[0].all(), xyz[heavy].tolist(), occupancies[heavy].tolist(), strict=True)
    for site, position, occupancy in values:
        atom = site.atom
        atom.pos, atom.occ = gemmi.Position(*position), occupancy
    masker = gemmi.SolventMasker(gemmi.AtomicRadiiSet.Refmac)
    masker.island_min_volume = 0  # The search for enclosed solvent is slow, and hardly changes R.
    # The mask is shrunk by whole grid steps, so a step must not be longer than that distance.
    d_min, grid = data.resolution.min(), gemmi.Int8Grid()
    spacing = min(max(d_min / 4, 0.6), d_min / 2.1, 0.99 * masker.rshrink)
    grid.setup_from(structure, spacing=spacing)
    masker.put_mask_on_int8_grid(grid, structure[0])
    # The transform has the opposite sign to a structure factor's, and holds only h ≥ 0.
    transform = fft.rfftn(grid.array.T.astype(np.float32), workers=cpu_threads()).T
    is_mate = data.hkl[:, 0] < 0
    found = transform[tuple(np.where(is_mate[:, None], -data.hkl, data.hkl).T)].astype(complex)
    return np.where(is_mate, found, found.conj()) * data.cell.volume / grid.point_count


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
        # B_sol is relative to the overall B, so it may be negative.
        if 0 <= scaling.k_sol < 1 and -200 < scaling.b_sol < 500 and np.isfinite(scaling.k_overall):
            return scaling
    raise CrystalError("the model cannot be scaled to the data: do they belong together?")


def r_factor(data: Reflections, f_model: Complexes, rows: Mask) -> float | None:
    """Return Σ|F_obs - F_model| / ΣF_obs over some reflections, or None if there are none."""
    observed = data.amplitudes[rows]
    misfit = np.abs(observed - np.abs(f_model[rows]))
    return float(misfit.sum() / observed.sum()) if observed.any() else None


class Agreement:
    """A model's structure factors on the data's scale, and the error to expect of them."""

    def __init__(self, f_atoms: Complexes, f_mask: Complexes, data: Reflections) -> None:
        self._data, scaling = data, _fit_scaling(f_atoms, f_mask, data)
        #: The structure factors of the solvent mask.
        self.f_mask = f_mask
        #: The bulk solvent's density in electrons per Å³, and its B in Å².
        self.k_sol, self.b_sol = float(scaling.k_sol), float(scaling.b_sol)
        #: The Cartesian B tensor of the overall scale in Å², in the order 11, 22, 33, 12, 13, 23.
        self.overall_b = tuple(scaling.b_overall.elements_pdb())
        #: Each reflection's overall scale, from electrons to the data's unit.
        self.scale = np.array(scaling.get_overall_scale_factor(data.hkl), float)
        #: The bulk solvent's structure factors, in electrons.
        self.f_solvent = self.k_sol * np.exp(-self.b_sol * data._squares) * f_mask
        #: The model's structure factors, in the data's unit.
        self.f_model = self.scale * (f_atoms + self.f_solvent)

    @cached_property
    def errors(self) -> Errors:
        """Each reflection's σA and variance."""
        return fit_errors(np.abs(self.f_model), self._data)

    @cached_property
    def merit(self) -> Floats:
        """Each reflection's figure of merit m, the expected cosine of its phase error."""
        sigma_a, variance = self.errors
        x = self._data.amplitudes * sigma_a * np.abs(self.f_model) / variance
        return figure_of_merit(x, self._data.centric)

    def map_coefficients(self) -> dict[str, Complexes]:
        """Return F_model and the σA-weighted map coefficients."""
        observed = self.merit * self._data.amplitudes * np.exp(1j * np.angle(self.f_model))
        difference = observed - self.errors.sigma_a * self.f_model
        # A centric reflection's mFo has no model bias, so it stands in for 2mFo-DFc.
        return {
            "model": self.f_model,
            "2mFo-DFc": observed + np.where(self._data.centric, 0, difference),
            "mFo-DFc": difference,
        }
