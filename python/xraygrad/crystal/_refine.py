"""Reciprocal-space refinement of a model against its amplitudes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.crystal._agreement import Agreement
from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._model import Complexes, Floats, Model
from xraygrad.crystal._parameters import Parameters, b_similarity, curvatures
from xraygrad.crystal._placement import in_crystal
from xraygrad.crystal._reflections import Reflections
from xraygrad.crystal._restraints import Geometry, Restraints, plan_term
from xraygrad_kernels.crystal.refinement import amplitudes

#: The number of L-BFGS iterations in a cycle.
_ITERATIONS = 20
#: The automatic weight is lowered if the rms Z-score of the bonds or of the angles exceeds this.
_MAX_STRAIN = 1.0


@dataclasses.dataclass(frozen=True)
class Cycle:
    """A model's scores after one cycle of :func:`refine`. See :doc:`/refinement`."""

    #: The cycle's number. Cycle 0 scores the input model.
    number: int
    #: The R factor of the working reflections, ``Σ|F_obs - F_model| / ΣF_obs``, as a fraction.
    r_work: float
    #: The R factor of the free reflections, or None if there are none.
    r_free: float | None
    #: The deviations from ideal geometry, or None if there are no restraints.
    geometry: Geometry | None
    #: The weight of the X-ray target in this cycle, or None for cycle 0.
    weight: float | None


@dataclasses.dataclass(frozen=True)
class Refinement:
    """The result of :func:`refine`, which :func:`save` writes to files. See :doc:`/refinement`."""

    #: The refined model.
    model: Model
    #: The data that it was refined against.
    data: Reflections
    #: The scores of the input, and after each cycle.
    cycles: list[Cycle]
    #: The scaled structure factors of the model with its bulk solvent, under the key ``model``, and
    #: the σA-weighted map coefficients, under ``2mFo-DFc`` and ``mFo-DFc``. Each is complex128,
    #: (reflections,), in the unit and the order of ``data.amplitudes``.
    coefficients: dict[str, Complexes]
    #: Each reflection's figure of merit m, the expected cosine of its phase error. float64,
    #: (reflections,).
    merit: Floats
    #: The X-ray target, ``"rice"`` or ``"gaussian"``.
    target: str
    #: A sentence for each choice that was made in reading the files and building the restraints.
    notes: list[str]


class _Refiner:
    """The device arrays and the plans that last through all the cycles of a refinement."""

    def __init__(self, model: Model, data: Reflections, device: wp.Device) -> None:
        self._data, self._device = data, device
        self.parameters = parameters = Parameters(model, device)
        elements = model.elements.tolist()
        diffraction = xg.Diffraction(data.hkl, model.structure.cell, data.space_group, elements)
        arrays = parameters.xyz, parameters.adp, self._upload(model.occupancies)
        self._f_atoms = xg.plan(xg.structure_factors, *arrays, diffraction).run
        reflections_per_atom = int(np.sum(~data.free)) / max(int(np.sum(~model._hydrogen)), 1)
        #: The automatic weight, as a multiple of the target's base weight. With more reflections
        #: for each atom, a higher weight is possible without overfitting.
        self.weight_factor = min(max(reflections_per_atom / 2, 1.0), 4.0)
        self._terms: list[Callable[[], Any]] = []

    def _upload(self, values: Any, dtype: type = float) -> Any:
        return wp.array(values, dtype=dtype, device=self._device)

    def agreement(self, model: Model) -> Agreement:
        """Compare the model that the parameters now hold with the data."""
        f_atoms = self._f_atoms().numpy().astype(float) @ [1, 1j]
        return Agreement(model, f_atoms, self._data)

    def _target(self, target: str, agreement: Agreement) -> tuple[Callable[[], Any], Floats, float]:
        """Return the X-ray target, its second derivative in each amplitude, and its base weight."""
        data, working = self._data, ~self._data.free
        modelled = wp.zeros(len(data), device=self._device, requires_grad=True)
        out = wp.zeros(1, dtype=wp.float64, device=self._device, requires_grad=True)
        scale, shared = agreement.scale, {"mask": self._upload(working, wp.bool), "out": out}
        arrays = self._upload(data.amplitudes), modelled
        if target == "rice":
            scale, variance, base_weight = scale * agreement.sigma_a, agreement.variance, 1.0
            curvature = (2 - data._centric) / variance * agreement.figure_of_merit()
            flags = self._upload(data._centric, wp.bool)
            loss = xg.plan(xg.rice_xray_nll, *arrays, self._upload(variance), flags, **shared)
        else:
            sigmas = self._upload(data.sigmas)
            floor = xg.sigma_floor(self._upload(data.sigmas[working]))
            curvature = np.maximum(data.sigmas, floor.numpy()) ** -2
            misfit = (data.amplitudes - np.abs(agreement.f_model)) ** 2 * curvature
            # Dividing by the reduced χ² acts as if the sigmas were large enough to explain the
            # misfit.
            base_weight = 1 / max(float(misfit[working].mean()), 1)
            loss = xg.plan(xg.gaussian_xray_nll, *arrays, sigmas, sigma_floor=floor, **shared)
        solvent = np.column_stack([agreement.f_solvent.real, agreement.f_solvent.imag])
        constants = [self._upload(solvent, wp.vec2), self._upload(scale)]

        def run() -> Any:
            inputs = [self._f_atoms(), *constants]
            wp.launch(amplitudes, len(data), inputs, [modelled], device=self._device)
            return loss.run()

        return run, curvature * scale**2 * working, base_weight

    def cycle(
        self,
        model: Model,
        restraints: Restraints,
        agreement: Agreement,
        target: str,
        weight: float | None,
    ) -> tuple[Model, float]:
        """Run one cycle at a fixed solvent, scale and σA. Return the model and the weight used."""
        parameters = self.parameters
        xray_target, curvature, base_weight = self._target(target, agreement)
        weight = self.weight_factor * base_weight if weight is None else weight
        parameters.restart(model, curvatures(model, restraints, self._data, weight * curvature))
        xyz = parameters.xyz
        if not self._terms:
            self._terms = [plan_term(name, xyz, term) for name, term in restraints.terms.items()]
            similar = b_similarity(restraints)
            self._terms.append(plan_term("bond_nll", parameters.log_b_points, similar))
        # Only the contacts change from one cycle to the next.
        terms = [*self._terms, plan_term("repulsion_nll", xyz, restraints.repulsion(model.xyz))]

        # region book:objective
        def objective() -> list[tuple[float, Any]]:
            parameters.place()
            return [(weight, xray_target()), *((1.0, term()) for term in terms)]

        bounds: dict[str, Any] = {"lower": parameters.lower, "upper": parameters.upper}
        xg.minimize(objective, parameters.variables, **bounds, max_iterations=_ITERATIONS)
        # endregion book:objective
        parameters.place()
        return model.moved(parameters.xyz.numpy(), parameters.b_factors.numpy()), weight


def _map_coefficients(
    data: Reflections, agreement: Agreement, merit: Floats
) -> dict[str, Complexes]:
    """Return F_model and the σA-weighted map coefficients (R. J. Read, Acta Cryst. A42, 140)."""
    observed = merit * data.amplitudes * np.exp(1j * np.angle(agreement.f_model))
    difference = observed - agreement.sigma_a * agreement.f_model
    # A centric reflection's mFo has no model bias, so it stands in for 2mFo-DFc.
    return {
        "model": agreement.f_model,
        "2mFo-DFc": observed + np.where(data._centric, 0, difference),
        "mFo-DFc": difference,
    }


def refine(
    model: Model,
    data: Reflections,
    restraints: Restraints | None,
    *,
    cycles: int = 6,
    target: str = "rice",
    weight: float | None = None,
    device: wp.DeviceLike = None,
    callback: Callable[[Cycle], object] | None = None,
) -> Refinement:
    """Refine a model's positions and B factors against the working reflections.

    Each cycle fits the bulk solvent, the scale and σA, and then takes twenty iterations of L-BFGS
    on ``weight·(X-ray target) + restraints``. Occupancies stay fixed, and so does the anisotropic
    part of each ADP. The free reflections take no part. See :doc:`/refinement`.

    Args:
        model: The starting model, which is not changed. If it has a cell and a space group, they
            must match the data's.
        data: The measured amplitudes.
        restraints: The result of :func:`build_restraints` for this model. It may be None if
            ``cycles`` is 0.
        cycles: The number of cycles. With 0 the model is only scored.
        target: ``"rice"`` for maximum likelihood, or ``"gaussian"`` for least squares.
        weight: The weight of the X-ray target relative to the restraints. By default it is chosen
            from the number of reflections per atom, and lowered if the geometry suffers.
        device: The Warp device to run on; by default the current one.
        callback: Called with the input's :class:`Cycle`, and with another after each cycle.

    Returns:
        The refined model, the scores of every cycle, and the map coefficients.

    Raises:
        CrystalError: An option is invalid, or the model does not belong with the data or the
            restraints.
    """
    if isinstance(cycles, bool) or not isinstance(cycles, int) or cycles < 0:
        raise CrystalError(f"cycles={cycles!r} must be a whole number, 0 or more")
    if target not in ("rice", "gaussian"):
        raise CrystalError(f"target={target!r} must be 'rice' or 'gaussian'")
    if weight is not None and not 0 <= weight < math.inf:
        raise CrystalError(f"weight={weight} must be finite and non-negative")
    if cycles and restraints is None:
        raise CrystalError("refining needs restraints: make them with build_restraints")
    model = in_crystal(model, data)
    notes = [*model.notes, *data.notes, *(restraints.notes if restraints else ())]
    restraints = restraints and restraints._for(model)
    refiner, history = _Refiner(model, data, xg.default_workspace(device).device), []
    used_weight = None
    for number in range(cycles + 1):
        agreement = refiner.agreement(model)
        geometry = restraints.geometry(model.xyz) if restraints else None
        r_work, r_free = agreement.r_factor(~data.free), agreement.r_factor(data.free)
        assert r_work is not None
        history.append(Cycle(number, r_work, r_free, geometry, used_weight))
        if callback is not None:
            callback(history[-1])
        if number < cycles and restraints and geometry:
            if number and geometry.strain > _MAX_STRAIN:
                refiner.weight_factor *= max(_MAX_STRAIN / geometry.strain, 0.5) ** 2
            model, used_weight = refiner.cycle(model, restraints, agreement, target, weight)
    merit = agreement.figure_of_merit()
    coefficients = _map_coefficients(data, agreement, merit)
    return Refinement(model, data, history, coefficients, merit, target, notes)
