"""Everything that xraygrad needs of Warp and that Warp does not promise to keep.

No other module touches such a part. When Warp's minor version is raised in ``pyproject.toml``,
this is the one file to check against its source.
"""

import json
from collections.abc import Sequence
from functools import cache, wraps
from pathlib import Path
from struct import unpack_from
from typing import Any

import warp as wp


def component_shape(dtype: Any) -> tuple[int, ...]:
    """Return the shape of a vector or matrix type, or () for a scalar type."""
    return getattr(dtype, "_shape_", ())


def scalar_type(dtype: Any) -> type:
    """Return the type of a vector's or matrix's components, or the scalar type itself."""
    return getattr(dtype, "_wp_scalar_type_", dtype)


def new_argument_block(struct: Any) -> Any:
    """Return a zeroed ctypes structure with the layout of a ``wp.struct``."""
    return struct.ctype()


def field_names(struct: Any) -> set[str]:
    """Return the names of a ``wp.struct``'s fields."""
    return set(struct.vars)


def record_launch(kernel: wp.Kernel, device: wp.Device, block_dim: int) -> wp.Launch:
    """Compile or load a kernel, and return a launch whose size and argument are yet to be set."""
    return wp.Launch(kernel, device, block_dim=block_dim)


def add_overload(function: Any, overload: Any) -> None:
    """Let a native function take the argument types of another."""
    function.add_overload(overload)


def parameter_names(function: wp.Function) -> tuple[str, ...]:
    """Return the names of a ``wp.func``'s parameters."""
    return tuple(function.input_types)


def first_parameter_types(function: wp.Function) -> set[Any]:
    """Return the type of the first parameter in each overload of a ``wp.func``."""
    overloads = [*function.user_overloads.values(), *function.user_templates.values()]
    return {next(iter(overload.input_types.values())) for overload in overloads}


def recording_tape(device: wp.Device) -> wp.Tape | None:
    """Return the tape of the enclosing ``with wp.Tape()``, which all threads share."""
    return device.runtime.tape


def stop_recording(device: wp.Device) -> None:
    """Leave the tape that is recording, as the end of its ``with`` block would."""
    device.runtime.tape = None


def tape_callbacks(tape: wp.Tape) -> list[Any]:
    """Return the functions that ``record_func`` has put on a tape."""
    return [launch for launch in tape.launches if callable(launch)]


def track_gradients(tape: wp.Tape, arrays: Sequence[Any]) -> None:
    """Have ``tape.zero()`` clear the gradients of these arrays and of the kernels' arguments.

    Left alone, a tape learns of a kernel's arguments only in its backward pass.
    """
    for launch in tape.launches:
        if not callable(launch):
            inputs, outputs = launch[3:5]
            for argument in (*inputs, *outputs):
                tape.get_adjoint(argument)
    for array in arrays:
        tape.get_adjoint(array)


@cache
def _empty_kernel() -> wp.Kernel:
    def xraygrad_operator() -> None:
        pass

    return wp.kernel(xraygrad_operator, module="unique")


def record_accesses(
    tape: wp.Tape, read: Sequence[Any], written: Sequence[Any], **origin: Any
) -> None:
    """Tell ``wp.config.verify_autograd_array_access`` of an operator's reads and writes.

    ``origin`` has the ``operation``, ``filename`` and ``lineno`` that a warning will name.
    """
    for array in written:
        array.mark_write(**origin)
    for array in read:
        array.mark_read()
    # A launch of no threads is how the tape learns of arrays that have no gradient.
    tape.record_launch(_empty_kernel(), 0, 0, read, written, written[0].device)


def _is_cut_short(path: Path) -> bool:
    """Return whether a file of the kernel cache ends before its format says that it should."""
    content = path.read_bytes()
    if path.suffix == ".meta":
        try:
            json.loads(content)
        except ValueError:
            return True
        return False
    if path.suffix == ".ptx":
        _, entry, last_kernel = content.rpartition(b".entry")
        return not (entry and 0 < last_kernel.count(b"{") == last_kernel.count(b"}"))
    if len(content) >= 64 and content.startswith(b"\x7fELF"):
        # An ELF file ends with its table of segments or its table of sections.
        segments_at, sections_at, segments, sections = unpack_from("<32xQQ8xH2xH", content)
        return len(content) < max(segments_at + 56 * segments, sections_at + 64 * sections)
    return len(content) < 64


def _recompile_damaged_kernels() -> None:
    """Have Warp remove a module's damaged files before it looks whether that module is cached.

    Catching a failure to load would not do: the driver is not told a cubin's length.
    """
    compile_module = wp.Module._compile

    def checked(module: wp.Module, device: Any, output_dir: Any, *rest: Any, **named: Any) -> bool:
        for path in Path(output_dir).glob("wp_*"):
            if path.suffix in (".meta", ".o", ".ptx", ".cubin") and _is_cut_short(path):
                path.unlink(missing_ok=True)
        return compile_module(module, device, output_dir, *rest, **named)

    wp.Module._compile = checked  # type: ignore[method-assign, assignment]


def _read_without_switching_streams() -> None:
    """Have ``array.numpy()`` name the null stream for its copy, and leave the current one alone.

    Warp's own makes the null stream current and then restores the old one. Two threads that
    overlap there, or a Ctrl-C, leave the null stream current for good. Every later capture then
    fails with "unknown stream".
    """
    to_numpy = wp.array.numpy

    @wraps(to_numpy)
    def numpy(array: Any, **options: Any) -> Any:
        if not (array.ptr and array.device.is_cuda):
            return to_numpy(array, **options)
        host = wp.empty_like(array, device="cpu", requires_grad=False, pinned=False)
        null_stream = array.device.null_stream
        null_stream.wait_stream(array.device.stream)
        wp.copy(host, array, stream=null_stream)  # A copy to pageable memory waits for its end.
        return to_numpy(host, **options)

    wp.array.numpy = numpy


@cache
def mend_warp() -> None:
    """Work around two faults of Warp, for the whole process. Call it after ``wp.init()``."""
    _recompile_damaged_kernels()
    if wp.is_cuda_available():
        _read_without_switching_streams()
