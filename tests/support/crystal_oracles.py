"""A model's R factors as gemmi alone finds them, and a way to spoil a model."""

import gemmi
import numpy as np


def shaken(model, rms, seed=0):
    noise = np.random.default_rng(seed).normal(0, rms / np.sqrt(3), model.xyz.shape)
    return model.moved(model.xyz + noise)


def scored_by_gemmi(structure, data):
    """R and R-free, from gemmi's density, mask and scaling."""
    density, mask = gemmi.DensityCalculatorX(), gemmi.FloatGrid()
    density.d_min = data.cell.calculate_d_array(data.hkl).min()
    density.set_refmac_compatible_blur(structure[0])
    density.grid.setup_from(structure)
    density.put_model_density_on_grid(structure[0])
    mask.setup_from(structure, spacing=0.5)
    gemmi.SolventMasker(gemmi.AtomicRadiiSet.Cctbx).put_mask_on_float_grid(mask, structure[0])
    values = [
        gemmi.transform_map_to_f_phi(grid).get_value_by_hkl(data.hkl, unblur=blur)
        for grid, blur in ((density.grid, density.blur), (mask, 0))
    ]
    lattice, working = (data.cell, data.space_group), ~data.free
    atoms, solvent = (gemmi.ComplexAsuData(*lattice, data.hkl, f) for f in values)
    measured = np.c_[data.amplitudes, data.sigmas][working].astype("f4")
    scaling = gemmi.Scaling(*lattice)
    scaling.use_solvent = True
    scaling.prepare_points(
        atoms, gemmi.ValueSigmaAsuData(*lattice, data.hkl[working], measured), solvent
    )
    scaling.fit_isotropic_b_approximately()
    scaling.fit_parameters()
    scaling.scale_data(atoms, solvent)
    misfit = np.abs(np.abs(atoms.value_array) - data.amplitudes)
    return [misfit[rows].sum() / data.amplitudes[rows].sum() for rows in (working, data.free)]
