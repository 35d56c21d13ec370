"""Structure factors by direct summation over every symmetry image of every atom.

An image and a reflection are each a row of numbers. The first three are a fractional position in
half turns, or Miller indices, so their dot product is the phase. The dot product of the rest is the
displacement factor's base-2 logarithm: one number each if isotropic, and six if not. An image's row
ends with its occupancy.

Images are sorted by element into runs of ``RUN``, padded with empty ones. The forward pass gives
each work item some reflections and walks over images; the VJP does the reverse. Sums are kept in
the arrays' type for one run, and in FP64 from there on.
"""

import math
from functools import cache
from typing import Any

import warp as wp

from xraygrad_kernels.math.bits import economised, fma, rounder
from xraygrad_kernels.math.numerics import ln2, pi, signed_exp2
from xraygrad_kernels.runtime.build import DType, Kernel, Real, arguments, kernel
from xraygrad_kernels.runtime.memory import block_loader, lanes_of, loader, storer
from xraygrad_kernels.runtime.status import Flag, halted, raise_flags

RUN = 64
#: The reflections or images that a work item owns, on the CPU (where it is a vector) and on CUDA.
LANES = {False: RUN, True: 2}
_GRADIENT = Flag.GRADIENT.value
_cosine = economised(
    [(-(math.pi**2)) ** k / math.factorial(2 * k) for k in range(16)], (0, 0.25), 6, 9
)
_sine = economised(
    [math.pi * (-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(16)], (0, 0.25), 5, 9
)
_entry = loader(wp.int32)
_store_wide = storer(wp.float64, wp.float64, False)
_Arguments: Any = arguments(
    **dict.fromkeys(("xyz", "adp", "occupancies", "seed", "images", "partials"), wp.uint64),
    **dict.fromkeys(("out_grad_xyz", "out_grad_adp", "out_grad_occupancies"), wp.uint64),
    **dict.fromkeys(("reflection_rows", "form_factors", "image_maps"), wp.uint64),
    **dict.fromkeys(("atom_of_image", "first_image", "element_of_run"), wp.uint64),
    **dict.fromkeys(("operations", "slots", "reflections", "padded", "chunks"), wp.int32),
)


# region book:wave
@wp.func(inline=True)
def wave(half_turns: Real, octaves: Real) -> tuple[Real, Real, Real]:
    """2^octaves at a phase of so many half turns: a signed size, and a cosine and sine to scale."""
    whole = half_turns + rounder(half_turns)
    rest = half_turns - (whole - rounder(half_turns))
    size = signed_exp2(octaves, whole)
    return size, _cosine(rest * rest), rest * _sine(rest * rest)
    # endregion book:wave


@cache
def images_kernel(real: DType, size: int) -> Kernel:
    """Each image's row, from its atom's numbers by its operation's affine map."""
    load, store = loader(real), storer(real, wp.float64, False)
    Atom = wp.types.vector(size + 1, wp.float64)
    load_map = block_loader(wp.types.matrix((size, size + 1), wp.float64))

    @kernel("images", _Arguments)
    def images(a: _Arguments) -> None:
        slot = a.first + wp.tid()
        if halted(a.status) or slot >= a.items:
            return
        at = wp.int64(slot) * wp.int64(size + 1)
        owner = wp.int64(_entry(a.atom_of_image, wp.int64(slot)))
        row = Atom()
        if owner >= wp.int64(0):
            atom = Atom(wp.float64(1))
            for k in range(3):
                atom[k] = wp.float64(load(a.xyz, owner * wp.int64(3) + wp.int64(k)))
            for k in range(wp.static(size - 3)):
                atom[3 + k] = wp.float64(load(a.adp, owner * wp.int64(size - 3) + wp.int64(k)))
            image = load_map(a.image_maps, slot - _entry(a.first_image, owner)) * atom
            for k in range(wp.static(size)):
                cells = wp.where(k < 3, wp.rint(image[k] / wp.float64(2)), wp.float64(0))
                row[k] = image[k] - wp.float64(2) * cells  # small numbers keep the phase's digits
            row[size] = wp.float64(load(a.occupancies, owner))
        for k in range(wp.static(size + 1)):
            store(a.images, at + wp.int64(k), row[k])

    return images


@cache
def pairs_kernel(real: DType, size: int, cuda: bool, backward: bool) -> Kernel:
    """Partial sums, [chunk][owned row][component], over every ``chunks``-th run of the others."""
    lanes, components = LANES[cuda], size + 1 if backward else 2
    ways = min(lanes, 4)  # independent sums in flight, which hide each other's latency
    Own, Other = (wp.types.vector(size + image, real) for image in (backward, not backward))
    Sum, Weight = wp.types.vector(components, real), wp.types.vector(2, real)
    Total = wp.types.vector(components, wp.float64)
    Owned, get_own, put_own = lanes_of(size + backward, lanes, real)
    Sums, get_sum, put_sum = lanes_of(components, lanes, real)
    Totals, get_total, put_total = lanes_of(components, lanes, wp.float64)
    load, load_own, load_other, load_seed = loader(real), *map(block_loader, (Own, Other, Weight))

    @wp.func(inline=True)
    def added(before: Sum, own: Own, other: Other, weight: Weight) -> Sum:
        phase = fma(own[2], other[2], fma(own[1], other[1], own[0] * other[0]))
        octaves = own[3] * other[3]
        for k in range(4, wp.static(size)):
            octaves = fma(own[k], other[k], octaves)
        scale, re, im = wave(phase, octaves)
        if wp.static(backward):
            along = scale * fma(weight[0], re, weight[1] * im)
            across = scale * fma(weight[1], re, -weight[0] * im)
            after = Sum()
            for k in range(wp.static(size)):
                after[k] = fma(wp.where(k < 3, across, along), other[k], before[k])
            after[size] = before[size] + along
            return after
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
        chunk = item // (owners // lanes)
        first = item % (owners // lanes) * lanes
        count = wp.where(cuda, lanes, wp.min(lanes, owners - first))  # a constant would be unrolled
        owned = Owned()
        for lane in range(count):
            put_own(
                owned, lane, load_own(wp.where(backward, a.images, a.reflection_rows), first + lane)
            )
        totals = Totals()
        for start in range(chunk * RUN, others, a.chunks * RUN):
            kind = _entry(a.element_of_run, wp.int64(wp.where(backward, first, start) // RUN))
            factors = wp.int64(kind) * wp.int64(a.padded)
            sums = Sums()
            j = int(start)
            stop = wp.min(start + RUN, others)
            while j < stop:
                other = load_other(wp.where(backward, a.reflection_rows, a.images), j)
                weight = Weight()
                if wp.static(backward):
                    weight = load_seed(a.seed, j) * load(a.form_factors, factors + wp.int64(j))
                lane = int(0)
                while lane < count // ways:
                    for way in range(wp.static(ways)):
                        at = lane + way * wp.static(lanes // ways)
                        own = get_own(owned, at)
                        put_sum(sums, at, added(get_sum(sums, at), own, other, weight))
                    lane += 1
                j += 1
            for lane in range(count):
                factor = real(1)
                if wp.static(not backward):
                    factor = load(a.form_factors, factors + wp.int64(first + lane))
                put_total(
                    totals, lane, get_total(totals, lane) + Total(get_sum(sums, lane) * factor)
                )
        for lane in range(count):
            row = wp.int64(chunk) * wp.int64(owners) + wp.int64(first + lane)
            total = get_total(totals, lane)
            for k in range(wp.static(components)):
                _store_wide(a.partials, row * wp.int64(components) + wp.int64(k), total[k])

    return pairs


@cache
def gradients_kernel(real: DType, size: int, accumulate: bool) -> Kernel:
    """Each atom's gradients: its images', taken back through their maps. An address may be 0."""
    load, store = loader(real), storer(real, wp.float64, accumulate)
    Row, Image = (wp.types.vector(n, wp.float64) for n in (size + 1, size))
    load_row = block_loader(Row)
    load_map = block_loader(wp.types.matrix((size, size + 1), wp.float64))

    @wp.func
    def keep(address: wp.uint64, atom: int, width: int, k: int, value: wp.float64) -> int:
        if address == wp.uint64(0):
            return 0
        finite = store(address, wp.int64(atom) * wp.int64(width) + wp.int64(k), value)
        return wp.where(finite, 0, _GRADIENT)

    @kernel("atom_gradients", _Arguments)
    def gradients(a: _Arguments) -> None:
        atom = a.first + wp.tid()
        if halted(a.status) or atom >= a.items:
            return
        total = Row()
        presence = wp.float64(0)
        for operation in range(a.operations):
            slot = _entry(a.first_image, wp.int64(atom)) + operation
            row = Row()
            for chunk in range(a.chunks):
                row += load_row(a.partials, chunk * a.slots + slot)
            image = Image()
            for k in range(wp.static(size)):
                image[k] = row[k] * wp.where(k < 3, pi(presence), ln2(presence))
            total += image * load_map(a.image_maps, operation)
            presence += row[size]
        total *= wp.float64(load(a.occupancies, wp.int64(atom)))
        flags = keep(a.out_grad_occupancies, atom, 1, 0, presence)
        for k in range(3):
            flags |= keep(a.out_grad_xyz, atom, 3, k, total[k])
        for k in range(wp.static(size - 3)):
            flags |= keep(a.out_grad_adp, atom, size - 3, k, total[3 + k])
        raise_flags(a.status, flags)

    return gradients
