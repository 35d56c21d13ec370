"""Structure factors by direct summation over every symmetry image of every atom.

F(h) = Σ occupancy·f(h)·T(h)·e^(2πi·h·x), where f is the form factor and T the Debye-Waller factor.

Each image and each reflection is a row of ``size`` numbers. The first three are twice the
fractional position, or the Miller indices, so their dot product is the phase divided by π. The dot
product of the rest is log2 T. That takes one number if the ADPs are isotropic (``size`` is 4), and
six if they are anisotropic (``size`` is 9). An image's row has its occupancy at the end.

A term's tangent is f·T·e^(iφ)·(d occupancy + occupancy·(d ln T + i·dφ)). So in the JVP an image's
row has the occupancy's tangent in place of the occupancy, and then ``size`` more numbers, whose dot
products with a reflection's row are occupancy·dφ and occupancy·d ln T.

Images are sorted by element into ``slots``, and padded with empty ones so that each run holds one
element. In the forward pass a work item owns a few reflections and loops over the images. In the
VJP it owns a few images and loops over the reflections. In a batch it serves one model.
"""

import math
from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.diffraction.atoms import ATOM_FIELDS, atom_loaders, gradients_storer
from xraygrad_kernels.math.bits import economised, fma, rounder
from xraygrad_kernels.math.numerics import ln2, pi, signed_exp2
from xraygrad_kernels.runtime.build import DType, Kernel, Real, arguments, kernel
from xraygrad_kernels.runtime.memory import (
    block_loader,
    lanes_of,
    load_int32,
    loader,
    store_float64,
    storer,
)
from xraygrad_kernels.runtime.status import halted

#: The number of images or reflections in a run.
RUN = 64
#: The number of reflections or images that a work item owns, by whether it runs on CUDA.
LANES = {False: RUN, True: 2}
# cos(πr) and sin(πr) / r as polynomials in r², for |r| ≤ ½.
_COSINE_SERIES = [(-(math.pi**2)) ** k / math.factorial(2 * k) for k in range(16)]
_SINE_SERIES = [math.pi * (-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(16)]
_cosine = economised(_COSINE_SERIES, (0, 0.25), 6, 9)
_sine = economised(_SINE_SERIES, (0, 0.25), 5, 9)
# seed: real, (batch, reflections, 2), the cotangents of the real and imaginary parts.
# images: real, (batch, slots, image_size).
# partials: float64, (chunks, batch, reflections, 2), or (chunks, batch, slots, size + 1) backward.
# reflection_rows: real, (padded, size), where padded is the reflections rounded up to whole runs.
# form_factors: real, (elements, padded), in electrons.
# image_maps: float64, (operations, size, size + 1), the affine maps from an atom to its images.
# atom_of_image: int32, (slots,), or -1 for an empty slot.
# first_image: int32, (atoms,), the slot from which an atom's images follow.
# element_of_run: int32, (slots / RUN,), a row of form_factors.
_Arguments: Any = arguments(
    **ATOM_FIELDS,
    **dict.fromkeys(("seed", "images", "partials"), wp.uint64),
    **dict.fromkeys(("reflection_rows", "form_factors", "image_maps"), wp.uint64),
    **dict.fromkeys(("atom_of_image", "first_image", "element_of_run"), wp.uint64),
    **dict.fromkeys(("operations", "slots", "reflections", "padded", "chunks"), wp.int32),
    batch=wp.int32,
)


# region book:wave
@wp.func(inline=True)
def phasor(half_turns: Real, log2_T: Real) -> tuple[Real, Real, Real]:
    """Return 2^log2_T·e^(iπ·half_turns) as a signed amplitude, a cosine and a sine.

    Whole half turns only change the sign, so the polynomials need to cover just ±π/2.
    """
    whole = half_turns + rounder(half_turns)
    rest = half_turns - (whole - rounder(half_turns))
    amplitude = signed_exp2(log2_T, whole)
    return amplitude, _cosine(rest * rest), rest * _sine(rest * rest)
    # endregion book:wave


def image_size(size: int, jvp: bool) -> int:
    """Return the number of reals in an image's row."""
    return 2 * size + 1 if jvp else size + 1


@wp.func
def _exponent_per_unit(k: int) -> wp.float64:
    """Return the change in the phase in radians, or in ln T, for a unit of a row's product k."""
    return wp.where(k < 3, pi(wp.float64(0)), ln2(wp.float64(0)))


@cache
def images_kernel(real: DType, size: int, jvp: bool = False) -> Kernel:
    """Make the kernel that computes each image's row from its atom's position and ADP."""
    store = storer(real, wp.float64, False)
    load_atom, load_tangent = atom_loaders(real, size)
    width = image_size(size, jvp)
    Row = wp.types.vector(width, wp.float64)
    load_map = block_loader(wp.types.matrix((size, size + 1), wp.float64))

    @kernel("images", _Arguments)
    def images(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if halted(a.status) or item >= a.items:
            return
        model, slot = item // a.slots, item % a.slots
        owner = load_int32(a.atom_of_image, wp.int64(slot))
        row = Row()
        if owner >= 0:
            to_image = load_map(a.image_maps, slot - load_int32(a.first_image, wp.int64(owner)))
            atom = load_atom(a, model, owner)
            occupancy = atom[size]
            atom[size] = wp.float64(1)  # A position gets the map's shift, and a tangent does not.
            image = to_image * atom
            for k in range(wp.static(size)):
                # Move the image to the cell around the origin, where its phase rounds least.
                cells = wp.where(k < 3, wp.rint(image[k] / wp.float64(2)), wp.float64(0))
                row[k] = image[k] - wp.float64(2) * cells
            if wp.static(jvp):
                moved = load_tangent(a, model, owner)
                row[size] = moved[size]
                moved[size] = wp.float64(0)
                tangent = to_image * moved
                for k in range(wp.static(size)):
                    row[size + 1 + k] = occupancy * tangent[k] * _exponent_per_unit(k)
            else:
                row[size] = occupancy
        for k in range(wp.static(width)):
            store(a.images, wp.int64(item) * wp.int64(width) + wp.int64(k), row[k])

    return images


@cache
def pairs_kernel(
    real: DType, size: int, cuda: bool, backward: bool, batched: bool = False, jvp: bool = False
) -> Kernel:
    """Make the kernel that sums over the pairs of an image and a reflection, into ``partials``.

    The runs of the rows that are looped over are dealt out in turn to ``chunks`` work items.
    """
    lanes = LANES[cuda]
    ways = min(lanes, 4)  # independent sums in flight, which hide each other's latency
    if backward:
        own_size, other_size, components = size + 1, size, size + 1
    else:
        own_size, other_size, components = size, image_size(size, jvp), 2
    Own, Other = wp.types.vector(own_size, real), wp.types.vector(other_size, real)
    Sum, Weight = wp.types.vector(components, real), wp.types.vector(2, real)
    Total = wp.types.vector(components, wp.float64)
    Owned, get_own, put_own = lanes_of(own_size, lanes, real)
    Sums, get_sum, put_sum = lanes_of(components, lanes, real)
    Totals, get_total, put_total = lanes_of(components, lanes, wp.float64)
    load, load_seed = loader(real), block_loader(Weight)
    load_own, load_other = block_loader(Own), block_loader(Other)

    @wp.func(inline=True)
    def add_term(before: Sum, own: Own, other: Other, weight: Weight) -> Sum:
        """Add one pair's term. In the VJP, ``weight`` is the seed times the form factor."""
        phase = fma(own[2], other[2], fma(own[1], other[1], own[0] * other[0]))
        log2_T = own[3] * other[3]
        for k in range(4, wp.static(size)):
            log2_T = fma(own[k], other[k], log2_T)
        scale, re, im = phasor(phase, log2_T)
        if wp.static(backward):
            in_phase = scale * fma(weight[0], re, weight[1] * im)
            quadrature = scale * fma(weight[1], re, -weight[0] * im)
            after = Sum()
            for k in range(wp.static(size)):
                after[k] = fma(wp.where(k < 3, quadrature, in_phase), other[k], before[k])
            after[size] = before[size] + in_phase
            return after
        elif wp.static(jvp):
            in_phase = other[size]
            for k in range(3, wp.static(size)):
                in_phase = fma(own[k], other[size + 1 + k], in_phase)
            quadrature = own[0] * other[size + 1]
            for k in range(1, 3):
                quadrature = fma(own[k], other[size + 1 + k], quadrature)
            return Sum(
                fma(scale, fma(in_phase, re, -quadrature * im), before[0]),
                fma(scale, fma(in_phase, im, quadrature * re), before[1]),
            )
        else:
            scale *= other[size]
            return Sum(fma(scale, re, before[0]), fma(scale, im, before[1]))

    @kernel("structure_factors", _Arguments)
    def pairs(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if halted(a.status) or item >= a.items:
            return
        owners = wp.where(backward, a.slots, a.padded)
        others = wp.where(backward, a.reflections, a.slots)
        part = item // (owners // lanes)  # the index of its (chunk, model) in the partial sums
        first = item % (owners // lanes) * lanes
        batch = wp.where(batched, a.batch, 1)
        chunk, model = part // batch, part % batch
        # Each model has its own images, and all have the same reflections.
        own_start = wp.where(backward, model * a.slots, 0)
        other_start = wp.where(backward, 0, model * a.slots)
        # The count is a constant only on CUDA: unrolled loops would not vectorise on the CPU.
        count = wp.where(cuda, lanes, wp.min(lanes, owners - first))
        owned = Owned()
        for lane in range(count):
            own_rows = wp.where(backward, a.images, a.reflection_rows)
            put_own(owned, lane, load_own(own_rows, own_start + first + lane))
        totals = Totals()
        for start in range(chunk * RUN, others, a.chunks * RUN):
            first_slot = wp.where(backward, first, start)
            element = load_int32(a.element_of_run, wp.int64(first_slot // RUN))
            factors = wp.int64(element) * wp.int64(a.padded)
            sums = Sums()
            j = int(start)
            stop = wp.min(start + RUN, others)
            while j < stop:
                other = load_other(wp.where(backward, a.reflection_rows, a.images), other_start + j)
                weight = Weight()
                if wp.static(backward):
                    seed = load_seed(a.seed, model * a.reflections + j)
                    weight = seed * load(a.form_factors, factors + wp.int64(j))
                lane = int(0)
                while lane < count // ways:
                    for way in range(wp.static(ways)):
                        at = lane + way * wp.static(lanes // ways)
                        own = get_own(owned, at)
                        put_sum(sums, at, add_term(get_sum(sums, at), own, other, weight))
                    lane += 1
                j += 1
            for lane in range(count):
                factor = real(1)
                if wp.static(not backward):
                    factor = load(a.form_factors, factors + wp.int64(first + lane))
                so_far = get_total(totals, lane)
                put_total(totals, lane, so_far + Total(get_sum(sums, lane) * factor))
        kept = wp.where(backward, a.slots, a.reflections)
        for lane in range(count):
            row = wp.int64(part) * wp.int64(kept) + wp.int64(first + lane)
            total = get_total(totals, lane)
            if backward or first + lane < kept:
                for k in range(wp.static(components)):
                    store_float64(a.partials, row * wp.int64(components) + wp.int64(k), total[k])

    return pairs


@cache
def gradients_kernel(
    real: DType, size: int, accumulate: bool, shared: tuple[str, ...] = ()
) -> Kernel:
    """Make the kernel that takes the images' gradients back through their maps to each atom."""
    load = loader(real)
    Row, Image = wp.types.vector(size + 1, wp.float64), wp.types.vector(size, wp.float64)
    load_row = block_loader(Row)
    load_map = block_loader(wp.types.matrix((size, size + 1), wp.float64))
    store_gradients = gradients_storer(real, size, accumulate, shared)

    @kernel("atom_gradients", _Arguments)
    def gradients(a: _Arguments) -> None:
        item = a.first + wp.tid()
        if halted(a.status) or item >= a.items:
            return
        model, atom = item // a.atoms, item % a.atoms
        total = Row()
        grad_occupancy = wp.float64(0)
        for operation in range(a.operations):
            slot = load_int32(a.first_image, wp.int64(atom)) + operation
            row = Row()
            for chunk in range(a.chunks):
                row += load_row(a.partials, (chunk * a.batch + model) * a.slots + slot)
            image = Image()
            for k in range(wp.static(size)):
                image[k] = row[k] * _exponent_per_unit(k)
            total += image * load_map(a.image_maps, operation)
            grad_occupancy += row[size]
        total *= wp.float64(load(a.occupancies, wp.int64(model * a.occupancies_stride + atom)))
        total[size] = grad_occupancy
        store_gradients(a, item, total)

    return gradients
