"""Reciprocal-space refinement of a model against its amplitudes."""

import dataclasses
from collections.abc import Callable

import numpy as np
import warp as wp

from xraygrad.crystal._chemistry.hydrogens import Riding, riding
from xraygrad.crystal._chemistry.special_positions import special_positions
from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._io.scores import had_riding_hydrogens
from xraygrad.crystal._model import Complexes, Floats, Model
from xraygrad.crystal._placement import reconcile
from xraygrad.crystal._reflections import Reflections
from xraygrad.crystal._restraints import Geometry, Restraints
from xraygrad.crystal._solve.parameters import b_ratios
from xraygrad.crystal._solve.solver import Refiner
from xraygrad.crystal._solve.weight import AutomaticWeight
from xraygrad.crystal._target import LeastSquaresTarget, XrayTarget, faster_method

_TARGETS = {"rice": XrayTarget, "gaussian": LeastSquaresTarget}
#: A refinement has converged when a cycle lowers R, and the geometry's Z-score, by less than these
#: shares, and leaves the weight as it is. It ends after so many cycles in any case.
_R_TOLERANCE, _STRAIN_TOLERANCE, _MOST_CYCLES = 0.01, 0.1, 15
#: A greater weight would overflow the gradients.
_MOST_WEIGHT = 1e30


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
    #: The mean figure of merit.
    mean_fom: float | None = None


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
    #: A sentence for each choice that was made in reading the files and building the restraints,
    #: and for what the refinement did or found that is worth a look.
    notes: list[str]
    #: What was done with hydrogens, ``"riding"``, ``"input"`` or ``"none"``. Riding ones count in
    #: the scores and the maps, but are not in ``model``.
    hydrogens: str = "input"
    #: The bulk solvent's density, in electrons per Å³.
    k_sol: float | None = None
    #: The bulk solvent's B, in Å².
    b_sol: float | None = None
    #: The overall scale's Cartesian B tensor in Å², in the order 11, 22, 33, 12, 13, 23.
    overall_b: tuple[float, ...] | None = None
    #: Whether the last cycle met the test of convergence, or None if there was no cycle.
    converged: bool | None = None


def default_hydrogens(model: Model, cycles: int | None, has_restraints: bool) -> str:
    """Return how hydrogens are treated if the caller does not say.

    A model that is only scored is taken as it stands. Our own result is the exception: its riding
    hydrogens were not written, and it needs them to give its recorded R again.
    """
    wants_them = cycles != 0 or (has_restraints and had_riding_hydrogens(model))
    return "riding" if wants_them and not model._hydrogen.any() else "input"


def _without_hydrogens(model: Model) -> Model:
    if not model._hydrogen.any():
        return model
    structure = model.structure.clone()
    structure.remove_hydrogens()
    return Model(structure, model.notes)


def _with_hydrogens(model: Model, restraints: Restraints, hydrogens: str) -> Riding:
    """Return the atoms that scatter, with their restraints."""
    if hydrogens == "input":
        everything = np.arange(len(model))
        return Riding(model, restraints._for(model), everything, everything, {})
    atoms = riding(model, restraints, add=hydrogens == "riding")
    b_factors = b_ratios(atoms.parents) * atoms.model.b_factors
    return dataclasses.replace(atoms, model=atoms.model.moved(atoms.model.xyz, b_factors))


def _check_options(cycles: object, target: str, weight: float | None, hydrogens: object) -> None:
    is_count = isinstance(cycles, int) and not isinstance(cycles, bool) and cycles >= 0
    if cycles is not None and not is_count:
        raise CrystalError(f"cycles={cycles!r} must be a whole number, 0 or more")
    if target not in _TARGETS:
        raise CrystalError(f"target={target!r} must be 'rice' or 'gaussian'")
    if weight is not None and not 0 <= weight <= _MOST_WEIGHT:
        raise CrystalError(
            f"weight={weight} must be finite and non-negative, and at most {_MOST_WEIGHT:g}"
        )
    if hydrogens not in (None, "riding", "input", "none"):
        raise CrystalError(f"hydrogens={hydrogens!r} must be 'riding', 'input' or 'none'")


class _History:
    """The scores of each cycle so far."""

    def __init__(
        self,
        target: XrayTarget,
        restraints: Restraints | None,
        callback: Callable[[Cycle], object] | None,
    ) -> None:
        self._target, self._restraints, self._callback = target, restraints, callback
        self.cycles: list[Cycle] = []

    def add(self, xyz: Floats, weight: float | None) -> None:
        """Score the model to which the target was last fitted."""
        fit = self._target._agreement
        geometry = self._restraints.geometry(xyz) if self._restraints else None
        r_factors, merit = self._target._r_factors(fit.f_model), float(fit.merit.mean())
        self.cycles.append(Cycle(len(self.cycles), *r_factors, geometry, weight, merit))
        if self._callback is not None:
            self._callback(self.cycles[-1])


def _run_cycles(
    refiner: Refiner,
    target: XrayTarget,
    history: _History,
    cycles: int | None,
    weight: float | None,
) -> bool:
    """Run the cycles, and return whether the last one converged."""
    automatic = AutomaticWeight(target._data.resolution.min())
    converged = False
    for _ in range(cycles or _MOST_CYCLES):
        used = automatic.value * target._natural_weight() if weight is None else weight
        refiner.cycle(used)
        history.add(refiner.xyz, used)
        before, after = history.cycles[-2:]
        assert before.geometry
        assert after.geometry
        is_steady = weight is not None or not automatic.adjust(before.geometry, after.geometry)
        strains = before.geometry.strain, after.geometry.strain
        converged = (
            is_steady
            and before.number > 0
            and before.r_work - after.r_work <= _R_TOLERANCE * before.r_work
            and strains[0] - strains[1] <= _STRAIN_TOLERANCE * max(strains[0], 1)
        )
        if converged and cycles is None:
            break
    return converged


def refine(
    model: Model,
    data: Reflections,
    restraints: Restraints | None,
    *,
    cycles: int | None = None,
    target: str = "rice",
    weight: float | None = None,
    hydrogens: str | None = None,
    device: wp.DeviceLike = None,
    callback: Callable[[Cycle], object] | None = None,
) -> Refinement:
    """Refine a model's positions and B factors against the working reflections.

    The overall B goes into the atoms, and a model that is far off is first moved as rigid bodies.
    Each cycle then minimises ``weight·(X-ray target) + restraints``, and fits the bulk solvent, the
    scale and σA again. Occupancies stay fixed, and so does the anisotropic part of each ADP. The
    free reflections serve only to correct σA. See :doc:`/refinement`.

    Args:
        model: The starting model, which is not changed. If it has a cell and a space group, they
            must suit the data's.
        data: The measured amplitudes. :func:`read_reflections` can limit their resolution.
        restraints: The result of :func:`build_restraints` for this model. It may be None if
            ``cycles`` is 0.
        cycles: The number of cycles; by default as many as it takes to converge. With 0 the model
            is only scored.
        target: ``"rice"`` for maximum likelihood, or ``"gaussian"`` for least squares.
        weight: The weight of the X-ray target relative to the restraints. By default it is chosen
            from the resolution, and raised or lowered to keep the geometry sound.
        hydrogens: ``"riding"`` replaces the model's hydrogens with riding ones, which are left out
            of the result. ``"input"`` refines the model's own like any other atom, and ``"none"``
            removes them. The default is ``"input"`` if the model has any, or is only scored, and
            otherwise ``"riding"``.
        device: The Warp device to run on; by default the current one.
        callback: Called with the input's :class:`Cycle`, and with another after each cycle.

    Returns:
        The refined model, the scores of every cycle, and the map coefficients.

    Raises:
        CrystalError: An option is invalid, or the model does not belong with the data or the
            restraints.
    """
    _check_options(cycles, target, weight, hydrogens)
    hydrogens = hydrogens or default_hydrogens(model, cycles, restraints is not None)
    if restraints is None and (cycles != 0 or hydrogens == "riding"):
        what = "adding hydrogens" if cycles == 0 else "refining"
        raise CrystalError(f"{what} needs restraints: make them with build_restraints")
    model, data = reconcile(model, data)
    notes = [*model.notes, *data.notes, *(restraints.notes if restraints else ())]
    if cycles != 0:
        model, projectors, remarks = special_positions(model)
        notes += remarks
    written = model if hydrogens == "input" else _without_hydrogens(model)
    atoms = _with_hydrogens(model, restraints, hydrogens) if restraints else None
    scatterers = atoms.model if atoms else written
    method = faster_method(scatterers, data, device, calls=1 if cycles == 0 else 100)
    xray = _TARGETS[target](scatterers, data, method=method, device=device)
    history, converged = _History(xray, atoms.restraints if atoms else None, callback), None
    history.add(scatterers.xyz, None)
    if cycles != 0 and atoms and restraints:
        held = np.tile(np.eye(3), (len(scatterers), 1, 1))
        held[atoms.kept] = projectors if hydrogens == "input" else projectors[~model._hydrogen]
        refiner = Refiner(atoms, held[atoms.parents], xray)
        notes += refiner.prepare()
        converged = _run_cycles(refiner, xray, history, cycles, weight)
        notes += refiner.strays()
        if cycles is None and not converged:
            notes.append(f"The refinement had not converged after {_MOST_CYCLES} cycles")
        moved = written.moved(refiner.xyz[atoms.kept], refiner.b_factors[atoms.kept])
        written = restraints._with_links(moved)
    fit = xray._agreement
    return Refinement(
        written,
        data,
        history.cycles,
        fit.map_coefficients(),
        fit.merit,
        target,
        notes,
        hydrogens,
        k_sol=fit.k_sol,
        b_sol=fit.b_sol,
        overall_b=fit.overall_b,
        converged=converged,
    )
