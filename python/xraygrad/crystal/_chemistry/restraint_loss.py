"""Restraints' terms as one loss, on the arrays of any framework."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import warp as wp

import xraygrad as xg
from xraygrad.crystal._frameworks import AnyArray, Rows, kind_of, namespace, operators, shape_of
from xraygrad.crystal._model import Floats, Indices
from xraygrad.crystal._terms import Term
from xraygrad_kernels.crystal.restraints import add_terms, append_mates

#: An operator's name, its positions, and its other arguments by name.
Call = tuple[str, AnyArray, Mapping[str, Any]]


def arguments(term: Term, n_atoms: int) -> dict[str, Any]:
    """Return a term as the constants that become its operator's keywords."""
    has_mates = "transforms" in term.parameters  # An atom may be paired with its own mate.
    return {"indices": Rows(term.indices, n_atoms, has_mates), **term.parameters}


def padded(contacts: Term, length: int) -> Term:
    """Lengthen a list of contacts by repeating them, with a closest approach of 0."""
    rows = np.resize(np.arange(len(contacts.indices)), length)
    parameters = {name: values[rows] for name, values in contacts.parameters.items()}
    parameters["distances"][len(contacts.indices) :] = 0
    return Term(contacts.indices[rows], parameters)


def mate_table(sources: Indices, transforms: Floats, n_atoms: int) -> dict[str, Any]:
    """Return the constants of :func:`with_mates`, from each mate's original and its transform."""
    counts = np.bincount(sources, minlength=n_atoms)
    return {
        "sources": sources,
        "transforms": transforms,
        "starts": np.concatenate([[0], np.cumsum(counts)]).astype(np.int32),
        "mates": np.argsort(sources, kind="stable").astype(np.int32),
    }


def warp_mates(xyz: AnyArray, table: Mapping[str, Any]) -> tuple[AnyArray, Callable[[], object]]:
    """Return a Warp array for :func:`with_mates`' result, and a function that fills it."""
    transforms, device = table["transforms"], xyz.device
    if not len(transforms):
        return xyz, lambda: None
    *leading, atoms, _ = shape_of(xyz)
    real, batch, extended = transforms.dtype, math.prod(leading), atoms + len(transforms)
    out = wp.zeros((*leading, extended, 3), real, device=device, requires_grad=xyz.requires_grad)
    inputs = [
        xyz.view(real).reshape((batch, atoms, 3)),
        table["starts"],
        table["mates"],
        transforms,
    ]
    outputs = [out.reshape((batch, extended, 3))]
    return out, lambda: wp.launch(
        append_mates(real), (batch, atoms), inputs, outputs, device=device
    )


def with_mates(xyz: AnyArray, table: Mapping[str, Any]) -> AnyArray:
    """Return the positions, followed by those of the symmetry mates that are linked to them."""
    if isinstance(xyz, wp.array):
        extended, place = warp_mates(xyz, table)
        place()
        return extended
    transforms = table["transforms"]
    if not len(transforms):
        return xyz
    # A matrix product could run in reduced precision on a GPU.
    turned = (transforms[:, :, :3] * xyz[..., table["sources"], :][..., None, :]).sum(-1)
    return namespace(xyz).concatenate([xyz, turned + transforms[:, :, 3]], axis=-2)


def total(xyz: AnyArray, calls: Sequence[Call]) -> AnyArray:
    """Return the sum of these operators' results for each conformer of ``xyz``."""
    leading = shape_of(xyz)[:-2]
    reduction = "batch" if leading else "sum"
    if not isinstance(xyz, wp.array):
        result = 0 * xyz[..., 0, 0]
        for name, positions, keywords in calls:
            batch = positions.reshape(-1, *positions.shape[-2:]) if leading else positions
            value = getattr(operators(xyz), name)(batch, **keywords, reduction=reduction)
            result = result + value.reshape(leading)
        return result
    # Only the sum over everything can be wider than the positions.
    real = getattr(wp, kind_of(xyz)[2]) if leading else wp.float64
    count, like = leading[0] if leading else 1, {"device": xyz.device}
    values = wp.empty((len(calls), count), real, requires_grad=xyz.requires_grad, **like)
    for k, (name, positions, keywords) in enumerate(calls):
        getattr(xg, name)(positions, **keywords, reduction=reduction, out=values[k], validate=False)
    out = wp.empty(count, wp.float64, requires_grad=xyz.requires_grad, **like)
    wp.launch(add_terms(real), count, [values], [out], **like)
    return out
