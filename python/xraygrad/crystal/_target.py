"""The X-ray target: how likely the measured amplitudes are, given a model's atoms."""

from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import numpy.typing as npt
import warp as wp

import xraygrad as xg
from xraygrad.crystal._files import CrystalError
from xraygrad.crystal._frameworks import AnyArray, Constants, kind_of, operators, shape_of, to_numpy
from xraygrad.crystal._model import Complexes, Floats, Model
from xraygrad.crystal._placement import reconcile
from xraygrad.crystal._reflections import Reflections
from xraygrad.crystal._solve.agreement import Agreement, r_factor, solvent_mask
from xraygrad.crystal._solve.parameters import adp_of, anisotropy_of
from xraygrad_kernels.crystal.target import amplitudes, scaled_sum

Method: TypeAlias = Literal["direct", "fft"]
#: Added to an intensity, so that the amplitude of a structure factor of 0 has a gradient.
_TINY = 1e-30
#: The number of evaluations for which a caller's own target chooses its method.
_MANY_CALLS = 10_000


def _diffraction(model: Model, data: Reflections, method: Method) -> xg.Diffraction:
    cell, group = model.structure.cell, model.structure.find_spacegroup()
    return xg.Diffraction(data.hkl, cell, group, model.elements.tolist(), method=method)


def faster_method(model: Model, data: Reflections, device: wp.DeviceLike, calls: int) -> Method:
    """Return the faster method for ``calls`` values with gradients, counting its start-up."""
    found = xg.default_workspace(device).device
    return _diffraction(model, data, "direct")._faster_method(found, calls)


class XrayTarget:
    """The likelihood of a crystal's measured amplitudes, as a function of a model's atoms.

    It fits a flat bulk solvent, an anisotropic scale and σA to the model, and holds them fixed
    until :meth:`update` is called. :meth:`f_model` and :meth:`nll` take Warp arrays, tensors or JAX
    arrays, and answer in kind. They are differentiable in all their arguments, can be traced, and
    neither wait for the device nor check the arrays' contents. See :doc:`/refinement`.

    The methods share three arguments, which are those of :func:`xraygrad.structure_factors`:

    * ``xyz`` is the positions in Å, (atoms, 3), in the model's order.
    * ``b`` is B in Å², (atoms,), or Cartesian U in Å², (atoms, 6).
    * ``occupancies`` is (atoms,), and by default the model's.

    For :meth:`f_model` and :meth:`nll`, any of them may have leading batch axes: one for a Warp
    array, and any number for the others. All models of a batch share the solvent, scale and σA.
    The first fit uses the model's U if it has any. To go on with B alone, :meth:`update` with that.

    Args:
        model: Supplies the elements, and the positions, ADPs and occupancies of the first fit.
        data: The measured amplitudes.
        method: How structure factors are computed, ``"direct"`` or ``"fft"``. By default it is
            whichever should be faster on ``device``.
        device: The Warp device of :meth:`update` and :meth:`r_factors`; by default the current one.
            The other methods run where their arrays are.

    Raises:
        CrystalError: The model does not belong with the data.
    """

    def __init__(
        self,
        model: Model,
        data: Reflections,
        *,
        method: Literal["direct", "fft"] | None = None,
        device: wp.DeviceLike = None,
    ) -> None:
        self._model = model = reconcile(model, data, move=False)[0]
        self._data, self._device = data, xg.default_workspace(device).device.alias
        self._diffraction = _diffraction(
            model, data, method or faster_method(model, data, device, _MANY_CALLS)
        )
        self._constants = Constants(self._host_values)
        self.update(model.xyz, adp_of(anisotropy_of(model), model.b_factors))

    def _host_values(self) -> dict[str, Any]:
        fit, data = self._agreement, self._data
        return {
            "occupancies": self._model.occupancies,
            "solvent": np.column_stack([fit.f_solvent.real, fit.f_solvent.imag]),
            "scale": fit.scale,
            "f_obs": data.amplitudes,
            "working": ~data.free,
            **self._loss_values(),
        }

    def _loss_values(self) -> dict[str, Any]:
        """Return the loss's own constants. ``sigma_a`` multiplies the model's amplitudes."""
        sigma_a, variance = self._agreement.errors
        return {"sigma_a": sigma_a, "variance": variance, "centric": self._data.centric}

    def _loss(self, ops: Any, f_obs: Any, f_calc: Any, given: Any, **keywords: Any) -> AnyArray:
        arrays = given["variance"], given["centric"], given["working"]
        return ops.rice_xray_nll(f_obs, f_calc, *arrays, **keywords)

    def _curvatures(self) -> Floats:
        """Return the loss's expected second derivative in each amplitude, in electrons."""
        fit, data = self._agreement, self._data
        sigma_a, variance = fit.errors
        return (2 - data.centric) / variance * fit.merit * (sigma_a * fit.scale) ** 2 * ~data.free

    def _natural_weight(self) -> float:
        """Return the factor that makes the loss a negative log-likelihood."""
        return 1.0

    def _one_model(self, xyz: Any, b: Any, occupancies: Any) -> tuple[Floats, Floats, Complexes]:
        """Return one model's positions, occupancies and atoms' structure factors, on the host."""
        atoms = len(self._model)
        occupancies = self._model.occupancies if occupancies is None else occupancies
        xyz, b, occupancies = map(to_numpy, (xyz, b, occupancies))
        for name, values, shapes in (
            ("xyz", xyz, [(atoms, 3)]),
            ("b", b, [(atoms,), (atoms, 6)]),
            ("occupancies", occupancies, [(atoms,)]),
        ):
            if values.shape not in shapes:
                raise CrystalError(
                    f"{name} has shape {values.shape}, not {' or '.join(map(str, shapes))}: "
                    "give the values of one model"
                )
            for atom in np.flatnonzero(~np.isfinite(values.reshape(atoms, -1)).all(axis=1)):
                raise CrystalError(f"{name} is not finite for {self._model.label(atom)}")
        positions, adp, occ = (
            wp.array(a, dtype=float, device=self._device) for a in (xyz, b, occupancies)
        )
        parts = xg.structure_factors(positions, adp, occ, self._diffraction).numpy().astype(float)
        return xyz, occupancies, parts[:, 0] + 1j * parts[:, 1]

    def update(
        self,
        xyz: "AnyArray | npt.ArrayLike",
        b: "AnyArray | npt.ArrayLike",
        occupancies: "AnyArray | npt.ArrayLike | None" = None,
    ) -> None:
        """Fit the bulk solvent, the scale and σA again, to one model.

        Call it when the atoms have moved by some tenths of an Å. It also takes NumPy arrays. A
        function that ``jax.jit`` has already traced keeps the earlier fit, so trace it again.

        Raises:
            CrystalError: The arrays are not those of one model, or cannot be scaled to the data.
        """
        self._fit(xyz, b, occupancies, keep_mask=False)
        self._constants.refresh()

    def _fit(self, xyz: Any, b: Any, occupancies: Any, keep_mask: bool) -> None:
        """Fit on the host alone. The arrays that the loss reads are left as they were."""
        xyz, occupancies, f_atoms = self._one_model(xyz, b, occupancies)
        f_mask = (
            self._agreement.f_mask
            if keep_mask
            else solvent_mask(self._model, xyz, occupancies, self._data)
        )
        self._agreement: Agreement = Agreement(f_atoms, f_mask, self._data)

    def r_factors(
        self,
        xyz: "AnyArray | npt.ArrayLike",
        b: "AnyArray | npt.ArrayLike",
        occupancies: "AnyArray | npt.ArrayLike | None" = None,
    ) -> tuple[float, float | None]:
        """Return R and R-free of one model, with the solvent and the scale of the last fit.

        They are fractions, and R-free is None if there is no free set. It also takes NumPy arrays.

        Raises:
            CrystalError: The arrays are not those of one model.
        """
        fit, f_atoms = self._agreement, self._one_model(xyz, b, occupancies)[-1]
        return self._r_factors(fit.scale * (f_atoms + fit.f_solvent))

    def _r_factors(self, f_model: Complexes) -> tuple[float, float | None]:
        r_work = r_factor(self._data, f_model, ~self._data.free)
        assert r_work is not None
        return r_work, r_factor(self._data, f_model, self._data.free)

    def f_model(self, xyz: AnyArray, b: AnyArray, occupancies: AnyArray = None) -> AnyArray:
        """Compute the structure factors of the atoms and the bulk solvent, on the data's scale.

        Returns:
            The real and imaginary parts, (..., reflections, 2), in the order of the data.
        """
        given = self._constants.like(xyz)
        occupancies = given["occupancies"] if occupancies is None else occupancies
        ops, kind = operators(xyz), kind_of(xyz)
        for name, array in (("b", b), ("occupancies", occupancies)):
            if (other := kind_of(array, name)) != kind:
                raise CrystalError(f"{name} is {' '.join(other)}, but xyz is {' '.join(kind)}")
        f_atoms = ops.structure_factors(xyz, b, occupancies, self._diffraction, validate=False)
        if kind[0] != "warp":
            return given["scale"][:, None] * (f_atoms + given["solvent"])
        result = wp.empty_like(f_atoms)
        before, after = (array.reshape((-1, len(self._data), 2)) for array in (f_atoms, result))
        inputs = [before, given["solvent"], given["scale"]]
        wp.launch(scaled_sum, before.shape[:2], inputs, [after], device=result.device)
        return result

    def nll(self, xyz: AnyArray, b: AnyArray, occupancies: AnyArray = None) -> AnyArray:
        """Compute the Rice negative log-likelihood of the working reflections.

        Returns:
            One value for each model. That is a tensor or JAX array with the batch's shape, which
            is () for one model; or a Warp array of shape (B,), or (1,) in float64 for one model.
        """
        given, f_model = self._constants.like(xyz), self.f_model(xyz, b, occupancies)
        batch, count = shape_of(f_model)[:-2], len(self._data)
        if kind_of(xyz)[0] != "warp":
            f_calc = given["sigma_a"] * ((f_model * f_model).sum(-1) + _TINY) ** 0.5
            arrays = given["f_obs"], f_calc.reshape(-1, count)
            return self._loss(operators(xyz), *arrays, given, reduction="batch").reshape(batch)
        parts, real, device = f_model.reshape((-1, count, 2)), f_model.dtype, f_model.device
        shape, is_active = parts.shape[:2], f_model.requires_grad
        f_obs = wp.empty(shape, dtype=real, device=device)
        f_calc = wp.empty(shape, dtype=real, device=device, requires_grad=is_active)
        inputs = [parts, given["sigma_a"], given["f_obs"]]
        wp.launch(amplitudes, shape, inputs, [f_calc, f_obs], device=device)
        if batch:
            return self._loss(xg, f_obs, f_calc, given, reduction="batch", validate=False)
        out = wp.empty(1, dtype=wp.float64, device=device, requires_grad=is_active)
        return self._loss(xg, f_obs, f_calc, given, out=out, validate=False)


class LeastSquaresTarget(XrayTarget):
    """The same with a Gaussian loss, on the measured sigmas and their floor."""

    @cached_property
    def _sigmas(self) -> Floats:
        working = wp.array(self._data.sigmas[~self._data.free], dtype=float, device=self._device)
        return np.maximum(self._data.sigmas, xg.sigma_floor(working).numpy())

    def _loss_values(self) -> dict[str, Any]:
        return {"sigma_a": np.ones(len(self._data)), "sigmas": self._sigmas}

    def _loss(self, ops: Any, f_obs: Any, f_calc: Any, given: Any, **keywords: Any) -> AnyArray:
        arrays = given["sigmas"], given["working"]
        return ops.gaussian_xray_nll(f_obs, f_calc, *arrays, sigma_floor=0.0, **keywords)

    def _curvatures(self) -> Floats:
        return (self._agreement.scale / self._sigmas) ** 2 * ~self._data.free

    def _natural_weight(self) -> float:
        """Dividing by the reduced χ² acts as if the sigmas were large enough for the misfit."""
        z_scores = (self._data.amplitudes - np.abs(self._agreement.f_model)) / self._sigmas
        return 1 / max(float(np.mean(z_scores[~self._data.free] ** 2)), 1)
