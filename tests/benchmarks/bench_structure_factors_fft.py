"""Structure factors by FFT, beside TorchRef's FFT route on a GPU and gemmi's on one CPU core."""

import os
from unittest import mock

import gemmi
import numpy as np
import torch
import warp as wp
from timing import agree, race, torchref

import xraygrad as xg
import xraygrad.torch as xt
from small_crystals import structure_of

CELL, GROUP, RESOLUTION = (110, 110, 146, 90, 90, 120), "P 32 2 1", 1.334
ATOMS, RADIUS = 8066, 31.0
WORK = "8066 atoms, 230,000 reflections"


def crystal():
    """A ball of atoms as dense as a protein, in a chain of 1.5 Å steps, with B from 10 to 60."""
    rng, xyz = np.random.default_rng(0), [np.array([30.0, 20.0, 40.0])]
    while len(xyz) < ATOMS:
        step = rng.normal(size=3)
        if np.linalg.norm((moved := xyz[-1] + 1.5 * step / np.linalg.norm(step)) - xyz[0]) < RADIUS:
            xyz.append(moved)
    elements = rng.choice(list("CNOS"), ATOMS, p=[0.62, 0.17, 0.2, 0.01]).tolist()
    hkl = gemmi.make_miller_array(gemmi.UnitCell(*CELL), gemmi.SpaceGroup(GROUP), RESOLUTION)
    return hkl, elements, (np.array(xyz), rng.uniform(10, 60, ATOMS), rng.uniform(0.5, 1, ATOMS))


def by_torchref(hkl, elements, where):
    """The engine inside TorchRef's ``ModelFT``, with its default grid, blur and cut-off."""
    symmetry = torchref("symmetry")
    context = torchref("model.context").ModelContext(
        cell=symmetry.Cell(CELL, device=where), spacegroup=symmetry.SpaceGroup(GROUP, device=where)
    )
    engine = torchref("model.sf_fft").SfFFT(context, max_res=RESOLUTION)
    tables = [gemmi.Element(symbol).it92 for symbol in elements]
    a, b = (
        torch.tensor(rows, dtype=torch.float32, device=where)
        for rows in ([[*t.a, t.c] for t in tables], [[*t.b, 0] for t in tables])
    )
    indices = torch.tensor(hkl, device=where)
    return lambda *atoms: torch.view_as_real(
        engine.compute_structure_factors(indices, *atoms, a, b)[0]
    )


def cuda(report, device):
    (hkl, elements, atoms), where = crystal(), wp.device_to_torch(device)
    fft, direct = (xg.Diffraction(hkl, CELL, GROUP, elements, method=m) for m in ("fft", "direct"))
    tensors = [
        torch.tensor(x, dtype=torch.float32, device=where, requires_grad=True) for x in atoms
    ]
    seed = torch.randn((len(hkl), 2), generator=torch.Generator().manual_seed(0)).to(where)

    def with_gradients(function):
        def step():
            with torch.autograd.set_multithreading_enabled(False):
                value = function(*tensors)
                return value.detach(), *torch.autograd.grad(value, tensors, seed)

        return step

    in_torch = with_gradients(lambda *atoms: xt.structure_factors(*atoms, fft))
    exact = with_gradients(lambda *atoms: xt.structure_factors(*atoms, direct))
    theirs = with_gradients(by_torchref(hkl, elements, where))
    names = ("value", "xyz", "adp", "occupancies")
    for name, right, mine, other in zip(names, exact(), in_torch(), theirs(), strict=True):
        agree(mine.cpu(), right.cpu(), 2e-4 if name == "value" else 1e-3, f"our {name}", show=True)
        agree(other.cpu(), right.cpu(), 0.3, f"TorchRef's {name}", show=True)

    arrays = [wp.array(x, dtype=float, device=device) for x in atoms]
    grads = {f"out_grad_{k}": wp.empty_like(x) for k, x in zip(names[1:], arrays, strict=True)}
    out, seeds = wp.empty(seed.shape, device=device), wp.from_torch(seed)

    def in_warp():
        xg.structure_factors(*arrays, fft, out=out, validate=False)
        xg.structure_factors_vjp(*arrays, fft, seed=seeds, **grads, validate=False)

    times = race({"Warp": in_warp, "PyTorch": in_torch, "TorchRef": theirs, "direct": exact})
    for route in ("Warp", "PyTorch"):
        work = f"FFT and VJP, {WORK}, {route}"
        report.add(work, times[route], "TorchRef's FFT", times["TorchRef"], 2.0)
    report.add(work, times["PyTorch"], "our direct sum", times["direct"])


def cpu(report, device):
    hkl, elements, atoms = crystal()
    structure = structure_of(CELL, gemmi.SpaceGroup(GROUP), elements, *atoms)

    def theirs():
        density = gemmi.DensityCalculatorX()
        density.d_min = RESOLUTION
        density.set_refmac_compatible_blur(structure[0])
        density.grid.setup_from(structure)
        density.put_model_density_on_grid(structure[0])
        spectrum = gemmi.transform_map_to_f_phi(density.grid, half_l=True)
        return spectrum.get_value_by_hkl(hkl, unblur=density.blur)

    arrays = [wp.array(x, dtype=float, device=device) for x in atoms]
    with mock.patch.dict(os.environ, XRAYGRAD_NUM_THREADS="1"):
        fft = xg.Diffraction(hkl, CELL, GROUP, elements, method="fft")
        ours = xg.plan(xg.structure_factors, *arrays, fft).run
        agree(ours().numpy(), theirs().view(np.float32), 1e-3, "gemmi's FFT", show=True)
        times = race({"ours": ours, "gemmi": theirs}, batches=5)
    report.add(f"CPU: FFT on one core, {WORK}", times["ours"], "gemmi", times["gemmi"], 0.5)
