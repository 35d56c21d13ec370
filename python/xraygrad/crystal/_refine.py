"""Refining a model against its amplitudes: the cycles, and the weight of the data."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.crystal._agreement import Agreement
from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._model import Floats, Model
from xraygrad.crystal._parameters import Parameters, similarity, stiffness
from xraygrad.crystal._placement import in_crystal
from xraygrad.crystal._reflections import Reflections
from xraygrad.crystal._restraints import Geometry, Restraints, prepared
from xraygrad_kernels.crystal.refinement import amplitudes

#: L-BFGS steps in a cycle.
_STEPS = 20
#: The automatic weight falls if the bonds' or angles' rms deviation passes this many sigmas.
_STRAIN = 1.0


@dataclasses.dataclass(frozen=True)
class Cycle:
    """The model's scores after a cycle; cycle 0 is the input. See :doc:`/refinement`."""

    #: The cycle's number.
    number: int
    #: The R factor of the working reflections.
    r_work: float
    #: That of the free ones, or None if there are none.
    r_free: float | None
    #: None if there are no restraints.
    geometry: Geometry | None
    #: The weight that the data had in this cycle; None for cycle 0.
    weight: float | None


@dataclasses.dataclass(frozen=True)
class Refinement:
    """What :func:`refine` returns. See :doc:`/refinement`."""

    #: The refined model.
    model: Model
    #: The data that it was refined against.
    data: Reflections
    #: The scores of the input, and after each cycle.
    cycles: list[Cycle]
    #: Complex structure factors under the keys ``model``, ``2mFo-DFc`` and ``mFo-DFc``.
    coefficients: dict[str, Any]
    #: Each reflection's figure of merit, m.
    merit: Floats
    #: The target's name.
    target: str
    #: Every choice that was made, from reading the files on.
    notes: list[str]


class _Fit:
    """The arrays and operators that last through all cycles."""

    def __init__(self, model: Model, data: Reflections, device: wp.Device) -> None:
        self._data, self._device = data, device
        self.parameters = parameters = Parameters(model, device)
        diffraction = xg.Diffraction(
            data.hkl, model.structure.cell, data.space_group, model.elements.tolist()
        )
        arrays = parameters.xyz, parameters.adp, self._upload(model.occupancies)
        self._atoms = xg.plan(xg.structure_factors, *arrays, diffraction).run
        #: The automatic weight, as a multiple of the one that suits the target. The more
        #: reflections there are for each atom, the less a high one overfits.
        heavy = max(int(np.sum(~model._hydrogen)), 1)
        self.boost = min(max(int(np.sum(~data.free)) / heavy / 2, 1.0), 4.0)
        self._terms: list[Callable[[], Any]] = []

    def _upload(self, values: Any, dtype: type = float) -> Any:
        return wp.array(values, dtype=dtype, device=self._device)

    def agreement(self, model: Model) -> Agreement:
        """Compare the model that the parameters now hold with the data."""
        return Agreement(model, self._atoms().numpy().astype(float) @ [1, 1j], self._data)

    def _target(self, target: str, agreement: Agreement) -> tuple[Callable[[], Any], Floats, float]:
        """The X-ray loss, its second derivative in each amplitude, and the weight that suits it."""
        data, working = self._data, ~self._data.free
        modelled = wp.zeros(len(data), device=self._device, requires_grad=True)
        out = wp.zeros(1, dtype=wp.float64, device=self._device, requires_grad=True)
        scale, shared = agreement.scale, {"mask": self._upload(working, wp.bool), "out": out}
        arrays = self._upload(data.amplitudes), modelled
        if target == "rice":
            scale, variance, natural = scale * agreement.trust, agreement.variance, 1.0
            curvature = (2 - data._centric) / variance * agreement.merit()
            flags = self._upload(data._centric, wp.bool)
            loss = xg.plan(xg.rice_xray_nll, *arrays, self._upload(variance), flags, **shared)
        else:
            sigmas = self._upload(data.sigmas)
            floor = xg.sigma_floor(self._upload(data.sigmas[working]))
            curvature = np.maximum(data.sigmas, floor.numpy()) ** -2
            misfit = (data.amplitudes - np.abs(agreement.total)) ** 2 * curvature
            natural = 1 / max(float(misfit[working].mean()), 1)  # as if sigmas explained the misfit
            loss = xg.plan(xg.gaussian_xray_nll, *arrays, sigmas, sigma_floor=floor, **shared)
        solvent = np.column_stack([agreement.solvent.real, agreement.solvent.imag])
        constants = [self._upload(solvent, wp.vec2), self._upload(scale)]

        def run() -> Any:
            wp.launch(
                amplitudes, len(data), [self._atoms(), *constants], [modelled], device=self._device
            )
            return loss.run()

        return run, curvature * scale**2 * working, natural

    def cycle(
        self,
        model: Model,
        restraints: Restraints,
        agreement: Agreement,
        target: str,
        weight: float | None,
    ) -> tuple[Model, float]:
        """The model after some steps at a fixed solvent, scale and error; and the weight used."""
        parameters = self.parameters
        misfit, curvature, natural = self._target(target, agreement)
        weight = self.boost * natural if weight is None else weight
        parameters.restart(model, stiffness(model, restraints, self._data, weight * curvature))
        if not self._terms:
            self._terms = [
                prepared(k, parameters.xyz, term) for k, term in restraints.terms.items()
            ]
            self._terms.append(prepared("bond_nll", parameters.levels, similarity(restraints)))
        terms = [
            *self._terms,
            prepared("repulsion_nll", parameters.xyz, restraints.repulsion(model.xyz)),
        ]

        # region book:objective
        def objective() -> list[tuple[float, Any]]:
            parameters.place()
            return [(weight, misfit()), *((1.0, term()) for term in terms)]

        bounds: dict[str, Any] = {"lower": parameters.lower, "upper": parameters.upper}
        xg.minimize(objective, parameters.variables, **bounds, max_iterations=_STEPS)
        # endregion book:objective
        parameters.place()
        return model.moved(parameters.xyz.numpy(), parameters.b_factors.numpy()), weight


def _coefficients(data: Reflections, agreement: Agreement, merit: Floats) -> dict[str, Any]:
    observed = merit * data.amplitudes * np.exp(1j * np.angle(agreement.total))
    difference = observed - agreement.trust * agreement.total
    # A centric reflection's mFo carries no bias toward the model, and needs no correction.
    return {
        "model": agreement.total,
        "2mFo-DFc": observed + ~data._centric * difference,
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
    device: Any = None,
    callback: Callable[[Cycle], object] | None = None,
) -> Refinement:
    """Refine positions and B against the working reflections. See :doc:`/refinement`.

    Args:
        restraints: From :func:`build_restraints` for this model. None will do for no cycles.
        cycles: Each fits solvent, scale and errors anew, then takes twenty steps. 0 only scores.
        target: ``"rice"`` or ``"gaussian"``.
        weight: That of the X-ray loss beside the restraints; automatic by default.
        device: By default Warp's current one.
        callback: Called with the scores of the input, and after each cycle.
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
    fit, history = _Fit(model, data, xg.default_workspace(device).device), []
    used = None
    for number in range(cycles + 1):
        agreement = fit.agreement(model)
        geometry = restraints.geometry(model.xyz) if restraints else None
        r_work, r_free = agreement.r_factor(~data.free), agreement.r_factor(data.free)
        assert r_work is not None
        history.append(Cycle(number, r_work, r_free, geometry, used))
        if callback is not None:
            callback(history[-1])
        if number < cycles and restraints and geometry:
            if number and geometry.strain > _STRAIN:
                fit.boost *= max(_STRAIN / geometry.strain, 0.5) ** 2
            model, used = fit.cycle(model, restraints, agreement, target, weight)
    merit = agreement.merit()
    return Refinement(
        model, data, history, _coefficients(data, agreement, merit), merit, target, notes
    )
