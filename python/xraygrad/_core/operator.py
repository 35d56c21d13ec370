"""The definition of an operator, from which its call, VJP, tape, plan and bridges all follow."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy.typing as npt

from xraygrad._core.arguments import (
    REALS,
    ArrayType,
    Shape,
    arithmetic_type,
    require_array,
    require_choice,
    scalars_of,
)
from xraygrad._core.elementwise.grid import elementwise_steps
from xraygrad._core.inputs import Arithmetic, Choice, Input, Number, SameAsFirst, match_shape
from xraygrad._core.steps import Step
from xraygrad._core.validation import DomainCheck
from xraygrad._core.workspace import Workspace
from xraygrad._util.errors import ContractError
from xraygrad_kernels.elementwise.program import Operand, Program, Role
from xraygrad_kernels.runtime.build import DType
from xraygrad_kernels.runtime.domains import FINITE, Domain

#: A call's arguments by name. Those that are None are left out.
Arguments: TypeAlias = Mapping[str, Any]
#: The inputs whose gradients are wanted, and the dtype of each gradient.
Gradients: TypeAlias = Mapping[str, DType]
Inputs: TypeAlias = Mapping[str, Input | Choice]


def seed_name(output: str) -> str:
    """Return the name of an output's seed (its cotangent): out_T has seed_T, and out has seed."""
    return "seed" + output.removeprefix("out")


def gradient_name(name: str) -> str:
    """Return the name of the array that receives an input's gradient."""
    return f"out_grad_{name}"


def tangent_name(name: str) -> str:
    """Return the name of an input's tangent, the direction in which it is differentiated."""
    return f"tangent_{name}"


def second_tangent_name(name: str) -> str:
    """Return the name of an input's tangent for a second differentiation."""
    return f"second_tangent_{name}"


class Output(NamedTuple):
    """The shape and dtype of an array that an operator writes."""

    shape: Shape
    dtype: DType
    #: Whether it is one number, whatever the inputs' sizes. A caller may then ask for it in
    #: float64, and PyTorch and JAX give it no axis.
    total: bool = False
    #: The input whose shape it always has, if there is one.
    like: str | None = None


class Guarantee(NamedTuple):
    """What a :class:`Plan` promises of its results. See :doc:`/workspaces`."""

    #: The type in which sums are kept.
    accumulator_dtype: type
    #: Whether the same inputs on the same device give the same bits.
    deterministic: bool
    #: The bound on the error against exact arithmetic, in words.
    error_bound: str


class ArrayLibrary(NamedTuple):
    """The few things that a broadcasting rule needs of PyTorch or JAX."""

    array: Any
    #: What an error calls such an array.
    array_name: str
    broadcast_shapes: Callable[..., Any]
    broadcast_to: Callable[[Any, Any], Any]
    #: Returns the float type that holds all these arrays.
    common_type: Callable[[list[Any]], Any]
    cast: Callable[[Any, Any], Any]
    #: Returns host numbers as an array on the device of another, in the widest float type.
    from_host: Callable[[Any, Any], Any]
    #: Issues a warning, if this library would warn of inputs of unequal shapes.
    warn_of_broadcast: Callable[[str], None]
    float32: Any
    bool: Any


class Operator(ABC):
    """A subclass defines an operator, and an instance is one call of it, checked.

    An instance sees an ``ArrayType`` for each array and ``Number`` for each Python number, and
    keeps no workspace. So it serves every later call whose shapes, dtypes and options are the same.
    A subclass declares ``inputs``, sets ``outputs`` in its constructor, and writes ``forward`` and
    ``vjp``. Everything else has a default.

    Args:
        arguments: The call's arguments. PyTorch and JAX may add ``known_batches``, the names of
            inputs whose first axis is a batch even if their shape could be read otherwise.
        workspace: The workspace of the first call.
        lengths: The lengths of named axes that are known before the inputs are looked at.
    """

    #: The arguments that are checked here. The first is an array, and sets the float type.
    inputs: ClassVar[Inputs]
    #: The float types that the first input may have.
    float_types: ClassVar[tuple[DType, ...]] = REALS
    #: The input in which it is linear, or "". It has the output's dtype, and the VJP for it alone
    #: does not read it.
    linear_in: ClassVar[str] = ""
    #: Whether it has ``hvp`` and ``second_jvp``.
    has_second_derivatives: ClassVar[bool] = False
    #: What a caller can do if it has none.
    second_order_remedy: ClassVar[str] = ""
    #: The argument that is a ``Topology`` or an array of indices, or "" if there is none.
    topology_input: ClassVar[str] = ""
    #: The keywords that PyTorch's form also takes by position.
    positional_in_torch: ClassVar[tuple[str, ...]] = ()
    #: Inputs that PyTorch's and JAX's forms take as keywords, although Warp's does not.
    framework_keywords: ClassVar[tuple[str, ...]] = ()
    #: With several outputs, the named tuple in which they are returned.
    result_type: ClassVar[Any] = None
    error: ClassVar[type[ContractError]] = ContractError
    #: The bound that a plan states. A call whose method depends on its arguments may set its own.
    error_bound: str = "32·u·(|f| + Σ|xᵢ·∂f/∂xᵢ|) per element, plus the rounding to the stored type"

    #: The arrays that the forward steps write. The VJP reads a seed like each of them.
    outputs: dict[str, Output]
    #: What a mean divides its sum by, or None if a mask's contents decide that.
    mean_divisor: int | None = 1

    def __init__(self, arguments: Arguments, workspace: Workspace, **lengths: int) -> None:
        self.arguments, self.lengths = arguments, lengths
        self.device, self.block_dim = workspace.device, workspace._block_dim
        #: The inputs that were given as arrays, and those that were given as numbers.
        self.arrays: dict[str, ArrayType] = {}
        self.numbers: dict[str, Input] = {}
        #: The inputs that have a batch axis, whose length is ``lengths["batch"]``. All elements of
        #: the batch share each other input, so its gradient is summed over them.
        self.batched: set[str] = set()
        self._origins: dict[str, str] = {}
        #: The inputs that get a gradient on a tape, if they have a ``.grad``.
        self.differentiable: list[str] = []
        #: The inputs that a tape must not record without a ``.grad``, each with the reason.
        self.must_have_gradient: dict[str, str] = {}
        #: Host arrays that the steps name as if they were arguments. They are uploaded once.
        self.constants: dict[str, npt.NDArray[Any]] = {}
        for name, declared in self.inputs.items():
            if isinstance(declared, Choice):
                require_choice(name, arguments.get(name), declared.values)
            elif name in arguments or not declared.optional:
                self._check_input(name, declared, arguments.get(name))

    def _check_input(self, name: str, declared: Input, value: object) -> None:
        if value is None and declared.number:
            raise ContractError(f"{name} is missing: pass a number")
        is_array = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if declared.number and not (is_array and declared.dtypes):
            if value is not Number:  # A value of any other kind is refused here, with the reason.
                declared.check_number(name, value, declared.domain, self.real)
            self.numbers[name] = declared
            return
        dtypes = [dtype for dtype in declared.dtypes if dtype not in (SameAsFirst, Arithmetic)]
        if SameAsFirst in declared.dtypes:
            dtypes = [self.dtype, *dtypes] if self.arrays else [*self.float_types, *dtypes]
        if Arithmetic in declared.dtypes:
            dtypes.append(self.real)
        self.arrays[name] = array = require_array(name, value, dtypes)
        if declared.shape:
            allowed = declared.shapes + declared.batched_shapes
            if name in self.arguments.get("known_batches", ()):
                allowed = [("batch", *axes) for axes in declared.shapes] + declared.batched_shapes
            axes = match_shape(name, scalars_of(array).shape, allowed, self.lengths, self._origins)
            if axes[0] == "batch":
                self.batched.add(name)
        if declared.differentiable:
            self.differentiable.append(name)

    @property
    def dtype(self) -> DType:
        """The float type of the first input."""
        return scalars_of(next(iter(self.arrays.values()))).dtype

    @property
    def real(self) -> DType:
        """The float type in which the kernels compute."""
        return arithmetic_type(self.dtype)

    @abstractmethod
    def forward(self) -> Sequence[Step]:
        """Return the steps that write the outputs."""

    @abstractmethod
    def vjp(self, gradients: Gradients, accumulate: bool) -> Sequence[Step]:
        """Return the steps that write these gradients from the seeds, or add to them."""

    def forward_with_gradients(self, gradients: Gradients) -> Sequence[Step]:
        """Return the steps that write the output and, for a seed of 1, these gradients.

        Only an operator whose own function takes ``out_grad_*`` arrays needs this.
        """
        raise NotImplementedError

    def jvp(self, tangents: Sequence[str]) -> Sequence[Step]:
        """Return the steps that write each output's tangent, J·u, to that output's array.

        u is the tangents of these inputs, each of which has its input's type, and is zero for the
        other inputs. This is never asked for ``linear_in`` alone, as ``forward`` serves for that.
        """
        raise NotImplementedError

    def hvp(self, tangents: Sequence[str], gradients: Gradients) -> Sequence[Step]:
        """Return the steps that write the tangents of these gradients, while the seeds are fixed.

        That is the Hessian of Σ seed·output, times the tangents of these inputs.
        """
        raise NotImplementedError

    def second_jvp(self, tangents: Sequence[str], second_tangents: Sequence[str]) -> Sequence[Step]:
        """Return the steps that write each output's second derivative, Σ uᵢ·vⱼ·∂²f/∂xᵢ∂xⱼ.

        u is the tangents of the first inputs named, and v is the second tangents of the others.
        """
        raise NotImplementedError

    def domain(self, name: str) -> Domain | None:
        """Return the values that an input, a seed or a tangent may hold in this call."""
        declared = self.inputs.get(name)
        return declared.domain if isinstance(declared, Input) else FINITE

    def domain_checks(self, arrays: Mapping[str, ArrayType]) -> list[DomainCheck]:
        """Return the checks that validation makes of these inputs, seeds and tangents."""

        def steps(operand: Operand, size: int, first: int) -> list[Step]:
            program = Program(None, operand.dtype, (operand,), (), self.device.is_cuda)
            return elementwise_steps(
                program, size, self.device, self.block_dim, first_operand=first
            )

        checks = []
        for name, array in arrays.items():
            if domain := self.domain(name):
                scalars = scalars_of(array)
                operand = Operand(name, Role.ELEMENT, scalars.dtype, domain)
                make_steps = functools.partial(steps, operand, scalars.size)
                checks.append(DomainCheck(scalars.size, [operand], make_steps))
        return checks

    def screened_forward(self) -> list[Step]:
        """Return forward steps that also raise ``Flag.INPUT`` if any domain check would fail.

        There are none if the checks are best made on their own.
        """
        return []

    def array_for_number(self, name: str) -> ArrayType:
        """Return the type of an array that, filled with an input's number, has the same effect."""
        axes = next(iter(self.numbers[name].shapes), ["1"])
        return ArrayType(tuple(int(self.lengths.get(axis, axis)) for axis in axes), self.real)

    def variant(self, selected: Sequence[str]) -> str:
        """Name this call's kernels for ``Plan.kernel_id``, given the outputs and seeds in use."""
        return f"{self.dtype.__name__}/{'+'.join(selected)}"

    @classmethod
    def unpack(cls, arguments: dict[str, Any], workspace: Workspace) -> dict[str, Any]:
        """Return the arguments with the arrays added that one of them holds, as a geometry may."""
        return arguments

    @classmethod
    def default_output(cls, arguments: Arguments) -> str:
        """Return the output that is computed when a caller chooses none of several."""
        return ""

    @classmethod
    def allows_repeats(cls, arguments: Arguments) -> bool:
        """Return whether a row of the topology may hold an index twice in this call."""
        return False

    @classmethod
    def broadcast(cls, arguments: dict[str, Any], library: ArrayLibrary) -> Shape | None:
        """Bring PyTorch's or JAX's arrays, in place, to shapes and dtypes that the inputs allow.

        Returns:
            The shape that the result must then be given, or None if it is right as it is.
        """
        return None
