"""Transmission of a whole spectrum through several materials."""

from collections.abc import Collection, Mapping
from typing import Any

import warp as wp

from xraygrad._core.arguments import REALS, given, require_array, require_choice
from xraygrad._core.elementwise.grid import one_wave, sum_partials_step
from xraygrad._core.pair import operator_pair, pair_recipe
from xraygrad._core.recipe import Layout, Recipe, Scratch, Step, gradient_name
from xraygrad._core.validation import finite_scan
from xraygrad._util.errors import ContractError, TransmissionError
from xraygrad_kernels.elementwise.program import Operand, Role
from xraygrad_kernels.runtime.domains import FINITE, NON_NEGATIVE
from xraygrad_kernels.runtime.status import Flag
from xraygrad_kernels.transmission import spectral as kernels

_DOMAINS = {"paths": FINITE, "weights": NON_NEGATIVE, "mu": NON_NEGATIVE}
#: A thread keeps every material's path in registers.
_MOST_MATERIALS = 16


class _Spectrum:
    def __init__(self, values: Mapping[str, Any]) -> None:
        paths = require_array("paths", values["paths"], REALS)
        weights, mu = (require_array(k, values[k], (paths.dtype,)) for k in ("weights", "mu"))
        require_choice("logged", values["logged"], (True, False))
        if weights.ndim != 1:
            raise ContractError(
                f"weights has shape {weights.shape} and must have shape (energies,)"
            )
        energies, several = weights.size, mu.ndim > 1
        if mu.shape != (paths.shape[0],) * several + (energies,):
            raise ContractError(
                f"mu has shape {mu.shape}, but paths has shape {paths.shape} and there are "
                f"{energies} weights: mu must be (materials, energies) with the materials along "
                "the first axis of paths, or (energies,) for one material"
            )
        materials = mu.shape[0] if several else 1
        if not 1 <= materials <= _MOST_MATERIALS:
            raise ContractError(f"mu has {materials} materials, not 1 to {_MOST_MATERIALS}")
        self.result = Layout(paths.shape[several:] or (1,), paths.dtype)
        self.variant = f"{paths.dtype.__name__}/{materials}" + "/logged" * values["logged"]
        self._device = values["workspace"].device
        self._kind = paths.dtype, materials, self._device.is_cuda, values["logged"]
        self._fields: dict[str, Any] = {name: name for name in _DOMAINS}
        self._fields |= {"pixels": paths.size // materials, "energies": energies}

    def by_pixel(self, backward: bool = False, add: bool = False, **fields: Any) -> Step:
        cuda, pixels = self._device.is_cuda, self._fields["pixels"]
        threads = 256 if cuda else 1
        items = -(-pixels // (threads * kernels.PIXELS[cuda])) * threads
        kernel = kernels.pixels_kernel(*self._kind, backward, add)
        return Step(kernel, items, self._fields | fields, pixels * self._fields["energies"])

    def backward(self, wanted: Collection[str], add: bool) -> list[Step]:
        real, materials, cuda, logged = self._kind
        pixels, energies = self._fields["pixels"], self._fields["energies"]
        levels = Scratch(0, 2 * pixels * wp.types.type_size_in_bytes(real) * logged)
        shared, steps = {"seed": "seed", "levels": levels}, []
        if logged or "paths" in wanted:
            target = gradient_name("paths") if "paths" in wanted else None
            steps.append(self.by_pixel(True, add, **shared, **given(out=target)))
        if not {"weights", "mu"} & set(wanted):
            return steps
        teams = -(-energies // kernels.ENERGIES[cuda])
        items = one_wave(self._device) // 2 if cuda else 64
        chunks = max(1, min(items // max(teams, 1), -(-pixels // kernels.RUN)))
        partials = levels.then(8 * (materials + 1) * energies * chunks)
        fields = self._fields | shared | {"partials": partials, "chunks": chunks}
        steps.append(
            Step(kernels.energies_kernel(*self._kind), teams * chunks, fields, pixels * energies)
        )
        for name, first, size in (("weights", 0, energies), ("mu", energies, materials * energies)):
            if name in wanted:
                own = Scratch(partials.start + 8 * first * chunks, 8 * size * chunks)
                out = Operand(
                    gradient_name(name), Role.ELEMENT, real, accumulate=add, flag=Flag.GRADIENT
                )
                steps.append(sum_partials_step(own, out, size, chunks, cuda))
        return steps


def _write(values: Mapping[str, Any]) -> Recipe[Any]:
    spectrum, workspace = _Spectrum(values), values["workspace"]
    scans = [finite_scan(k, values[k], workspace, domain) for k, domain in _DOMAINS.items()]
    return pair_recipe(
        values,
        spectrum.variant,
        tuple(_DOMAINS),
        spectrum.result,
        scans,
        lambda: [spectrum.by_pixel(out="out")],
        spectrum.backward,
    )


transmit_spectral, transmit_spectral_vjp = operator_pair(
    "transmit_spectral",
    _write,
    tuple(_DOMAINS),
    {"logged": False},
    tuple(_DOMAINS),
    """What is left of a spectrum: Σ over energies of weight·exp(-Σ over materials of mu·path).

    It is differentiable in all three arrays, which are all float32 or all float64.
    See :doc:`/hardening`.

    Args:
        paths: (materials, ...), the length that each ray runs in each material. The result has
            the other axes.
        weights: (energies,), the open beam's signal at each energy; non-negative.
        mu: (materials, energies), attenuation per unit length; non-negative. With shape
            (energies,) there is one material, and ``paths`` has no axis for it.
        logged: Return minus the logarithm of the sum, an optical depth for
            :func:`transmission_nll`. It is right even where the sum would underflow.
    """,
    "hardening",
    __name__,
    one_pass=False,
    error=TransmissionError,
)
