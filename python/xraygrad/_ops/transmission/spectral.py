"""Transmission of a whole spectrum through several materials."""

from collections.abc import Sequence
from typing import Any

import warp as wp

from xraygrad._core.arguments import Array
from xraygrad._core.call import call
from xraygrad._core.definition import operator, vjp_of
from xraygrad._core.inputs import SWITCH, Input
from xraygrad._core.launch import KernelStep
from xraygrad._core.operator import (
    Arguments,
    Gradients,
    Operator,
    Output,
    gradient_name,
    second_tangent_name,
    tangent_name,
)
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.sums import one_wave, sum_partials_step
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError, TransmissionError
from xraygrad_kernels.math.integers import ceil_div
from xraygrad_kernels.runtime.build import Kernel
from xraygrad_kernels.runtime.domains import NON_NEGATIVE
from xraygrad_kernels.runtime.status import Flag
from xraygrad_kernels.transmission import spectral as kernels
from xraygrad_kernels.transmission import spectral_tangents as tangent_kernels

#: A thread keeps every material's path in registers.
_MOST_MATERIALS = 16
_TABLES = ("weights", "mu")


def _tangent_fields(tangents: Sequence[str], second_tangents: Sequence[str] = ()) -> dict[str, Any]:
    names = [*map(tangent_name, tangents), *map(second_tangent_name, second_tangents)]
    return {name: name for name in names}


class TransmitSpectral(Operator):
    """One kernel sums over energies for each pixel, and another over pixels for each energy."""

    inputs = {
        "paths": Input(differentiable=True),
        "weights": Input("(energies,)", domain=NON_NEGATIVE, differentiable=True),
        "mu": Input(domain=NON_NEGATIVE, differentiable=True),
        "logged": SWITCH,
    }
    has_second_derivatives = True
    error = TransmissionError

    def __init__(self, arguments: Arguments, workspace: Workspace) -> None:
        super().__init__(arguments, workspace)
        paths, mu, energies = self.arrays["paths"], self.arrays["mu"], self.lengths["energies"]
        if mu.shape == (energies,):
            materials, pixel_shape = 1, paths.shape
        elif mu.shape == (paths.shape[0], energies):
            materials, pixel_shape = paths.shape[0], paths.shape[1:] or (1,)
        else:
            raise ContractError(
                f"mu has shape {mu.shape}, but paths has shape {paths.shape} and there are "
                f"{energies} weights: mu must be (materials, energies) with the materials along "
                "the first axis of paths, or (energies,) for one material"
            )
        if not 1 <= materials <= _MOST_MATERIALS:
            raise ContractError(f"mu has {materials} materials, not 1 to {_MOST_MATERIALS}")
        self.outputs = {"out": Output(pixel_shape, self.dtype)}
        self._materials, self._energies, self._pixels = materials, energies, paths.size // materials
        self._kind = self.dtype, materials, self.device.is_cuda, arguments["logged"]
        self._fields: dict[str, Any] = {name: name for name in self.arrays}
        self._fields |= {"pixels": self._pixels, "energies": energies}
        # Only a logged result keeps numbers for each pixel between its kernels.
        itemsize = wp.types.type_size_in_bytes(self.dtype)
        self._bytes_per_level = self._pixels * itemsize if arguments["logged"] else 0

    def _by_pixel(self, backward: bool, accumulate: bool, **fields: Any) -> Step:
        threads = 256 if self.device.is_cuda else 1
        items = ceil_div(self._pixels, threads * kernels.PIXELS[self.device.is_cuda]) * threads
        kernel = kernels.pixels_kernel(*self._kind, backward, accumulate)
        return KernelStep(kernel, items, self._fields | fields, self._pixels * self._energies)

    def forward(self) -> list[Step]:
        return [self._by_pixel(backward=False, accumulate=False, out="out")]

    def vjp(self, gradients: Gradients, accumulate: bool) -> list[Step]:
        logged = self.arguments["logged"]
        # For the logarithm, the first kernel leaves two numbers a pixel for the second.
        levels = Scratch(0, 2 * self._bytes_per_level)
        fields: dict[str, Any] = {"seed": "seed", "levels": levels}
        steps = []
        if "paths" in gradients:
            steps.append(self._by_pixel(True, accumulate, **fields, out=gradient_name("paths")))
        elif logged:
            steps.append(self._by_pixel(True, accumulate, **fields))
        if list(gradients) == ["paths"]:
            return steps
        teams = ceil_div(self._energies, kernels.ENERGIES[self.device.is_cuda])
        kernel = kernels.energies_kernel(*self._kind)
        return steps + self._by_energy(kernel, teams, gradients, accumulate, fields)

    def jvp(self, tangents: Sequence[str]) -> list[Step]:
        return [self._tangents_by_pixel("jvp", _tangent_fields(tangents), out="out")]

    def second_jvp(self, tangents: Sequence[str], second_tangents: Sequence[str]) -> list[Step]:
        fields = _tangent_fields(tangents, second_tangents)
        return [self._tangents_by_pixel("second_jvp", fields, out="out")]

    def hvp(self, tangents: Sequence[str], gradients: Gradients) -> list[Step]:
        logged = self.arguments["logged"]
        references = Scratch(0, 4 * self._pixels if logged else 0)
        levels = references.then(tangent_kernels.LEVELS * self._bytes_per_level)
        fields = _tangent_fields(tangents)
        fields |= {"seed": "seed", "references": references, "levels": levels}
        steps = []
        if "paths" in gradients:
            steps.append(self._tangents_by_pixel("hvp", fields, out=gradient_name("paths")))
        elif logged:
            steps.append(self._tangents_by_pixel("hvp", fields))
        if list(gradients) == ["paths"]:
            return steps
        kernel = tangent_kernels.energies_kernel(*self._tangent_kind(fields))
        return steps + self._by_energy(kernel, self._energies, gradients, False, fields)

    def _tangent_kind(self, fields: dict[str, Any]) -> tuple[type, int, bool, bool]:
        """Return the dtype, the materials, ``logged``, and whether a table has a tangent."""
        tables = _tangent_fields(_TABLES, _TABLES).keys() & fields.keys()
        return self.dtype, self._materials, self.arguments["logged"], bool(tables)

    def _tangents_by_pixel(self, derivative: str, fields: dict[str, Any], **out: str) -> Step:
        kernel = tangent_kernels.pixels_kernel(*self._tangent_kind(fields), derivative)
        pixels = self._pixels
        return KernelStep(kernel, pixels, self._fields | fields | out, pixels * self._energies)

    def _by_energy(
        self,
        kernel: Kernel,
        teams: int,
        gradients: Gradients,
        accumulate: bool,
        fields: dict[str, Any],
    ) -> list[Step]:
        """Return the steps that sum the tables' gradients, with the energies shared among teams.

        Their partial sums follow ``fields["levels"]`` in the scratch.
        """
        materials, energies, pixels = self._materials, self._energies, self._pixels
        cuda = self.device.is_cuda
        items = one_wave(self.device) // 2 if cuda else 64
        chunks = max(1, min(items // max(teams, 1), ceil_div(pixels, kernels.RUN)))
        partials = fields["levels"].then(8 * (materials + 1) * energies * chunks)
        fields = fields | self._fields | {"partials": partials, "chunks": chunks}
        steps: list[Step] = [KernelStep(kernel, teams * chunks, fields, pixels * energies)]
        options: dict[str, Any] = {
            "by_block": cuda,
            "accumulate": accumulate,
            "flag": Flag.GRADIENT,
        }
        for name, first, size in (("weights", 0, energies), ("mu", energies, materials * energies)):
            if name in gradients:
                own = Scratch(partials.start + 8 * first * chunks, 8 * size * chunks)
                out = gradient_name(name)
                steps.append(sum_partials_step(own, out, self.dtype, size, chunks, **options))
        return steps

    def variant(self, selected: Sequence[str]) -> str:
        logged = "/logged" if self.arguments["logged"] else ""
        return f"{self.dtype.__name__}/{self._materials}{logged}/{'+'.join(selected)}"


@operator(TransmitSpectral)
def transmit_spectral(
    paths: Array,
    weights: Array,
    mu: Array,
    *,
    logged: bool = False,
    out: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    tape: wp.Tape | None = None,
    validate: bool = True,
) -> Array:
    """Attenuate a polychromatic beam, which models beam hardening.

    Each ray gives the sum over energies of weight·exp(-Σ mu·path), where Σ runs over the materials.
    It has first and second derivatives in all three arrays. See :doc:`/hardening`.

    Args:
        paths: The length that each ray runs in each material, in any unit of length. float32 or
            float64, (materials, ...), with up to 16 materials.
        weights: The open beam's signal at each energy; non-negative. (energies,), in the dtype of
            ``paths``. An energy of weight 0 adds nothing, except to the derivatives in that weight.
        mu: Attenuation per unit length; non-negative. (materials, energies), in the dtype of
            ``paths``. With shape (energies,) there is one material, and ``paths`` has no axis for
            it.
        logged: Whether the result is minus the logarithm of the sum, an optical depth for
            :func:`transmission_nll`. That is right even where the sum would underflow.
        out: Receives the result. It is allocated if it is left out.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        tape: The tape to record on; by default the one that is recording, if any.
        validate: Whether to check the arrays' contents first, which waits for the device.

    Returns:
        The signal of each ray, with the dtype of ``paths`` and its axes after the materials.
    """
    return call(transmit_spectral, locals())


@vjp_of(transmit_spectral)
def transmit_spectral_vjp(
    paths: Array,
    weights: Array,
    mu: Array,
    *,
    logged: bool = False,
    seed: Array | None = None,
    out_grad_paths: Array | None = None,
    out_grad_weights: Array | None = None,
    out_grad_mu: Array | None = None,
    workspace: Workspace | None = None,
    stream: wp.Stream | None = None,
    validate: bool = True,
) -> None:
    """Compute the vector-Jacobian product (VJP) of :func:`transmit_spectral`.

    Each ray's result is the sum over energies of weight·exp(-Σ mu·path), where Σ runs over the
    materials. The gradients in ``weights`` and ``mu`` are summed over the rays. It overwrites those
    of the gradients' arrays that are given. See :doc:`/hardening`.

    Args:
        paths: The length that each ray runs in each material, in any unit of length. float32 or
            float64, (materials, ...), with up to 16 materials.
        weights: The open beam's signal at each energy; non-negative. (energies,), in the dtype of
            ``paths``. An energy of weight 0 adds nothing, except to the derivatives in that weight.
        mu: Attenuation per unit length; non-negative. (materials, energies), in the dtype of
            ``paths``. With shape (energies,) there is one material, and ``paths`` has no axis for
            it.
        logged: Whether the result is minus the logarithm of the sum, an optical depth for
            :func:`transmission_nll`. That is right even where the sum would underflow.
        seed: The gradient in the result, whose shape and dtype it has: the signal of each ray, with
            the dtype of ``paths`` and its axes after the materials.
        out_grad_paths: Receives the gradient in ``paths``. It has that input's shape and dtype.
        out_grad_weights: Receives the gradient in ``weights``. It has that input's shape and dtype.
        out_grad_mu: Receives the gradient in ``mu``. It has that input's shape and dtype.
        workspace: Supplies the stream, status flags and scratch; by default this thread's own.
        stream: If it is given, it must be the workspace's stream.
        validate: Whether to check the arrays' contents first, which waits for the device.
    """
    return call(transmit_spectral_vjp, locals())
