"""Following the unknowns through one evaluation, to find what would make its gradient wrong.

A tape keeps addresses and not values, and it passes nothing through an array with no gradient. So
every write is logged here with what it was computed from. Whatever is in doubt is let through.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from xraygrad._core.arguments import FLOATS, Array
from xraygrad._core.bound_call import BoundCall
from xraygrad._optim.backward_reads import backward_reads
from xraygrad._optim.kernel_flow import KernelFlow, Use
from xraygrad._optim.regions import Region, backing_array
from xraygrad._util.errors import ContractError
from xraygrad_kernels.runtime.warp_internals import KernelLaunch

#: The differentiable inputs of operators that weight a loss, and so may be held constant.
_WEIGHTS = ("var", "variance", "weight")


class Dependence(NamedTuple):
    """How a value depends on the unknowns."""

    #: The unknowns to which its gradient leads.
    active: frozenset[str] = frozenset()
    #: The unknowns to which a way is cut, each with the first cause.
    cuts: Mapping[str, str] = {}
    #: A loss that is added into it, and whose every way to the unknowns is cut, with those cuts.
    lost_loss: tuple[str, Mapping[str, str]] | None = None

    def cut(self, cause: str) -> "Dependence":
        """Return what is left of it once its gradient is lost."""
        cuts = {**dict.fromkeys(sorted(self.active), cause), **self.cuts}
        return Dependence(frozenset(), cuts, self.lost_loss)


def _combined(parts: Iterable[Dependence]) -> Dependence:
    total = Dependence()
    for part in parts:
        lost_loss = total.lost_loss or part.lost_loss
        total = Dependence(total.active | part.active, {**part.cuts, **total.cuts}, lost_loss)
    return total


@dataclasses.dataclass(eq=False)
class Step:
    """An operator's call, a kernel's launch, a copy, a fill or one of the objective's terms."""

    name: str
    #: Whether anything has read one of its results.
    is_used: bool = False
    is_term: bool = False


@dataclasses.dataclass(eq=False)
class Read:
    """One argument of a step, and the writes that it found in its memory."""

    step: Step
    label: str
    region: Region
    writes: list["Write"]
    dependence: Dependence
    #: Equal for two reads that are certain to find the same values.
    value: Hashable


@dataclasses.dataclass(eq=False)
class Write:
    """One result of a step."""

    step: Step
    label: str
    region: Region
    dependence: Dependence
    #: Equal for two writes of the same values, or None if nothing need have been written.
    value: int | None
    sources: Sequence[Read] = ()
    #: The reads that its backward pass may repeat, each with a test of whether it does.
    needs: Sequence[tuple[Read, Callable[[], bool]]] = ()
    #: The result, computed from the unknowns, whose place it took.
    replaced: "Write | None" = None


class Trace:
    """The steps of one evaluation. It is an ``Observer`` of Warp, and is told of our operators."""

    def __init__(self, unknowns: Mapping[str, Array]) -> None:
        self._unknowns = [
            Write(Step(name), name, Region(x), Dependence(frozenset([name])), None)
            for name, x in unknowns.items()
            if x.size
        ]
        #: The writes that no later one has covered, in order.
        self._writes: list[Write] = []
        self._values: dict[Hashable, int] = {}
        self._flows: dict[Hashable, KernelFlow] = {}
        self._counts: dict[str, int] = {}
        #: The float types of the unknowns, and of the arrays that are computed from them.
        self.float_types = {write.region.scalar_type for write in self._unknowns}

    def _step(self, name: str) -> Step:
        count = self._counts[name] = self._counts.get(name, 0) + 1
        return Step(name if count == 1 else f"{name} (call {count})")

    def _writes_in(self, region: Region) -> list[Write]:
        start, stop, device = region.start, region.stop, region.array.device
        return [
            write
            for write in (*self._unknowns, *self._writes)
            if write.region.start < stop
            and start < write.region.stop
            and write.region.array.device == device
        ]

    def _read(self, step: Step, argument: str, region: Region) -> Read:
        label, writes, parts = f"{argument} of {step.name}", self._writes_in(region), []
        for write in writes if region.has_floats else ():
            part = write.dependence
            if region.gradient_offset != write.region.gradient_offset:
                part = part.cut(f"{label} does not share the .grad of {write.label}")
            is_seen = region.collides(write.region) or region.layout == write.region.layout
            parts.append(part if is_seen else Dependence(part.active))
        known = [(w.region.start - region.start, w.value) for w in writes if w.value is not None]
        is_computed = any(w.value is not None and w.region.covers(region) for w in writes)
        value = (None if is_computed else region.start, region.array.shape, *known)
        return Read(step, label, region, writes, _combined(parts), value)

    def _write(
        self,
        step: Step,
        argument: str,
        region: Region,
        dependence: Dependence,
        origin: Hashable,
        sources: Sequence[Read] = (),
        needs: Sequence[tuple[Read, Callable[[], bool]]] = (),
    ) -> None:
        """Log a result. ``origin`` is equal for two steps that compute the same values."""
        label = f"{argument} of {step.name}"
        if not region.has_floats:
            dependence = Dependence()
        elif region.gradient_offset is None:
            dependence = dependence.cut(f"{label} has no .grad")
        if dependence.active and region.scalar_type in FLOATS:
            self.float_types.add(region.scalar_type)
        value = self._values.setdefault((origin, argument), len(self._values))
        write = Write(step, label, region, dependence, value, sources, needs)
        for earlier in self._writes_in(region):
            if earlier.value is not None and region.is_whole and region.collides(earlier.region):
                is_result = earlier.dependence.active and earlier.value != value
                write.replaced = earlier if is_result else write.replaced or earlier.replaced
            if region.covers(earlier.region) and earlier not in self._unknowns:
                self._writes.remove(earlier)
        self._writes.append(write)

    def _use(self, reads: Iterable[Read]) -> None:
        for read in reads:
            for write in read.writes:
                write.step.is_used = True

    def called(self, call: BoundCall) -> None:
        """Log a call of one of our operators."""
        recipe = call.loaded.recipe
        step = self._step(recipe.definition.name)
        regions = {name: Region(array) for name, array in call.arrays.items() if array.size}
        reads = {k: self._read(step, k, v) for k, v in regions.items() if k not in recipe.writes}
        self._use(reads.values())
        inputs = {k: v.dependence for k, v in reads.items() if k in recipe.operator.differentiable}
        active = tuple(name for name, dependence in inputs.items() if dependence.active)
        dependence = _combined(
            Dependence(part.active, {} if active and name in _WEIGHTS else part.cuts)
            for name, part in inputs.items()
        )
        needs = [
            (read, functools.partial(backward_reads, call, active, name))
            for name, read in reads.items()
        ]
        numbers = [call.values[name] for name in recipe.operator.numbers]
        origin = (call.loaded, *numbers, *(read.value for read in reads.values()))
        for name in (name for name in recipe.writes if name in regions):
            if recipe.writes[name].total and dependence.cuts and not active:
                dependence = dependence._replace(lost_loss=(step.name, dependence.cuts))
            self._write(step, name, regions[name], dependence, origin, [*reads.values()], needs)

    def _flow(self, launch: KernelLaunch, reads: Mapping[str, Read]) -> KernelFlow:
        ranks = {name: launch.arguments[name].ndim for name in reads}
        active = tuple(name for name, read in reads.items() if read.dependence.active)
        if (key := (launch.source, active, *ranks.items())) not in self._flows:
            self._flows[key] = KernelFlow(launch.source, ranks, active)
        return self._flows[key]

    def launched(self, launch: KernelLaunch) -> None:
        step = self._step(f"the kernel {launch.name}")
        arrays = {k: a for k, v in launch.arguments.items() if (a := backing_array(v)) is not None}
        reads = {k: self._read(step, k, Region(a, is_whole=False)) for k, a in arrays.items()}
        flow = self._flow(launch, reads)

        def region(name: str, reaches: Mapping[str, bool]) -> Region:
            array = arrays[name]
            is_whole = name in reaches and array is launch.arguments[name]
            has_a_thread_each = reaches.get(name) and array.shape == launch.shape
            return Region(array, bool(is_whole and (has_a_thread_each or array.size == 1)))

        for name in flow.read_by_all:
            reads[name] = self._read(step, name, region(name, flow.read_by_all))
        # An array that is handed to a function is taken to be written if it is among the outputs.
        handed_outputs = flow.escaped.intersection(launch.outputs)
        inputs = flow.read - handed_outputs
        self._use(reads[name] for name in inputs)
        origin = (
            launch.source,
            launch.shape,
            *(str(value) for name, value in launch.arguments.items() if name not in arrays),
            *(reads[name].value for name in sorted(inputs | flow.accumulated)),
        )
        everything = frozenset((name, Use.NONLINEAR) for name in inputs)
        for name, uses in (flow.written | dict.fromkeys(handed_outputs, everything)).items():
            dependence = self._kernel_result(uses, reads)
            if not launch.has_backward:
                dependence = dependence.cut(f"{step.name} has enable_backward=False")
            sources = [reads[source] for source in sorted({source for source, _ in uses})]
            needs = [(reads[source], lambda: True) for source, use in uses if use is Use.NEEDED]
            written = region(name, flow.written_by_all)
            self._write(step, name, written, dependence, origin, sources, needs)
        self._link(step, [reads[name] for name in flow.escaped - handed_outputs], reads.values())

    @staticmethod
    def _kernel_result(uses: Iterable[tuple[str, Use]], reads: Mapping[str, Read]) -> Dependence:
        parts = [(reads[k].dependence, use) for k, use in sorted(uses) if use is not Use.NEEDED]
        # Beside something active, a constant that is not simply added is taken to be a weight.
        is_active = any(part.active for part, _ in parts)
        return _combined(
            part if use is Use.LINEAR else Dependence(part.active, {} if is_active else part.cuts)
            for part, use in parts
        )

    def _link(self, step: Step, targets: Iterable[Read], sources: Iterable[Read]) -> None:
        """Allow that gradients may flow from some arrays to others, in a way that is not known."""
        active = _combined(read.dependence for read in sources).active
        for read in targets:
            if read.region.gradient_offset is not None and active - read.dependence.active:
                region = Region(read.region.array, is_whole=False)
                self._writes.append(Write(step, read.label, region, Dependence(active), None))

    def linked(self, arrays: Sequence[Array]) -> None:
        step = self._step("a recorded function")
        reads = [self._read(step, "an array", Region(a, False)) for a in arrays if a.size]
        self._use(reads)
        self._link(step, reads, reads)

    def copied(self, target: Any, source: Any) -> None:
        written, read = backing_array(target), backing_array(source)
        if written is not None and read is not None:
            step = Step("a copy")  # Uploads are copies too, so a count would mislead.
            found = self._read(step, "the source", Region(read, read is source))
            self._use([found])
            region = Region(written, written is target)
            self._write(step, "the result", region, found.dependence, found.value, [found])

    def filled(self, array: Array, value: object) -> None:
        if array.size:
            self._write(Step("a fill"), "the result", Region(array), Dependence(), str(value))

    def read_by_host(self, array: Array) -> None:
        if array.size:
            self._use([self._read(Step("the host"), "an array", Region(array))])

    def check(self, pairs: Sequence[tuple[float, Array]]) -> None:
        """Refuse an objective with these terms if its value or its gradient is sure to be wrong."""
        terms = [
            self._read(Step(f"term {k}", is_term=True), "the loss", Region(loss))
            for k, (weight, loss) in enumerate(pairs)
            if weight
        ]
        readers = _readers(terms)
        for write, reads in readers.items():
            _refuse_if_result_was_replaced(write, reads)
            for read, is_needed in write.needs if write.dependence.active else ():
                self._refuse_if_overwritten(read, is_needed)
        for term in terms:
            _refuse_if_cut(term)

    def _refuse_if_overwritten(self, read: Read, is_needed: Callable[[], bool]) -> None:
        found = {(write.region.layout, write.value) for write in read.writes}
        for later in self._writes_in(read.region):
            has_changed = (
                later.value is not None and (later.region.layout, later.value) not in found
            )
            is_other = later.step is not read.step and later.region.collides(read.region)
            if has_changed and is_other and is_needed():
                held = f", which held {read.writes[-1].label}" if read.writes else ""
                raise ContractError(
                    f"{later.label} overwrote {read.label}{held}, and the backward pass needs its "
                    "earlier contents: give each result an array of its own"
                )


def _readers(terms: Sequence[Read]) -> dict[Write, list[Read]]:
    """Return every write that enters the terms, with the reads through which it does."""
    readers: dict[Write, list[Read]] = {}
    pending, seen = list(terms), set(terms)
    for read in pending:
        for write in read.writes:
            readers.setdefault(write, []).append(read)
            pending += [source for source in write.sources if source not in seen]
            seen.update(write.sources)
    return readers


def _refuse_if_result_was_replaced(write: Write, reads: Sequence[Read]) -> None:
    """Two results were put in one array and it was then used twice, so the first went missing."""
    earlier = write.replaced
    if earlier is None or any(w.value == earlier.value for read in reads for w in read.writes):
        return
    reads = [r for r in reads if r.region.collides(earlier.region)]
    if earlier.step.is_used:
        reads = [read for read in reads if read.step.is_term]
    if len(reads) > 1:
        raise ContractError(
            f"{reads[0].writes[-1].label} overwrote {earlier.label}, so {reads[0].label} and "
            f"{reads[1].label} both get the later result: give each result an array of its own"
        )


def _refuse_if_cut(term: Read) -> None:
    dependence = term.dependence
    cuts = {name: cause for name, cause in dependence.cuts.items() if name not in dependence.active}
    what = f"{term.step.name} of the objective"
    if cuts:
        what += f" ({term.writes[-1].label})"
    elif dependence.lost_loss:
        loss, lost = dependence.lost_loss
        what, cuts = f"{loss}, in {what},", dict(lost)
    for name, cause in cuts.items():
        raise ContractError(
            f"{what} depends on {name}, but no gradient can reach {name} from it, as {cause}: "
            "create every array between them with requires_grad=True"
        )
