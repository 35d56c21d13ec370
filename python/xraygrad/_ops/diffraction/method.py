"""What the two methods of computing structure factors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy.typing as npt
import warp as wp

from xraygrad._core.arguments import Shape
from xraygrad._core.steps import Scratch, Step
from xraygrad._core.validation import DomainCheck
from xraygrad._ops.diffraction.experiment import Diffraction
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.status import Flag


class Method(ABC):
    """The steps of one kind of call.

    Args:
        diffraction: The experiment.
        atom_fields: The fields by which kernels find the atoms' arrays.
        batch: The number of models, which is 1 if no array has a batch axis.
        size: The numbers in an atom's position and its B or U, which are 4 or 9.
        real: The arrays' float type.
        device: Where the steps run.
    """

    error_bound: ClassVar[str]
    #: The tables that the steps name.
    constants: dict[str, npt.NDArray[Any]]

    def __init__(
        self,
        diffraction: Diffraction,
        atom_fields: Mapping[str, Any],
        batch: int,
        size: int,
        real: DType,
        device: wp.Device,
    ) -> None:
        self._atom_fields, self._batch, self._size = dict(atom_fields), batch, size
        self._real, self._device = real, device
        self._atoms, self._reflections = diffraction.n_atoms, len(diffraction.hkl)
        self._prepare(diffraction)

    @abstractmethod
    def _prepare(self, diffraction: Diffraction) -> None:
        """Make the constants."""

    @abstractmethod
    def output_steps(self, tangents: dict[str, str], flag: Flag) -> list[Step]:
        """Return the steps that write the value or, given the tangents' fields, its tangent."""

    @abstractmethod
    def gradient_steps(
        self, targets: dict[str, Any], accumulate: bool, shared: tuple[str, ...], used: Scratch
    ) -> list[Step]:
        """Return the steps that write each model's gradients to the places in these fields.

        Those of the ``shared`` inputs are in float64. The steps' scratch follows what is ``used``.
        """

    def adp_checks(self, shape: Shape) -> list[DomainCheck]:
        """Return the checks of the ADPs beyond their being finite, given their shape in atoms."""
        return []
