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


def structure_factors_by_torch(hkl, cell, group, elements):
    """The direct sum for one model, as a function of float64 tensors that PyTorch can derive."""
    import torch

    cell = gemmi.UnitCell(*cell)
    to_fractions = np.array(cell.frac.mat.tolist())
    seitz = np.array([op.float_seitz() for op in gemmi.SpaceGroup(group).operations()])
    squares = ((hkl @ to_fractions) ** 2).sum(axis=1) / 4
    tables = [gemmi.Element(symbol).it92 for symbol in elements]
    factors = torch.tensor(np.array([t.a @ np.exp(-np.outer(t.b, squares)) + t.c for t in tables]))
    vectors = torch.tensor(hkl @ seitz[:, :3, :3] @ to_fractions)
    shifts = torch.tensor(seitz[:, :3, 3] @ hkl.T)

    def total(xyz, adp, occupancies):
        if adp.ndim == 1:
            exponents = -adp[:, None, None] * torch.tensor(squares)
        else:
            u = adp[:, [0, 3, 4, 3, 1, 5, 4, 5, 2]].reshape(-1, 3, 3)
            exponents = -2 * np.pi**2 * torch.einsum("ori,aij,orj->aor", vectors, u, vectors)
        phases = 2 * np.pi * (torch.einsum("ori,ai->aor", vectors, xyz) + shifts)
        sizes = occupancies[:, None, None] * factors[:, None] * exponents.exp()
        return torch.stack([sizes * phases.cos(), sizes * phases.sin()], dim=-1).sum(dim=(0, 1))

    return total
