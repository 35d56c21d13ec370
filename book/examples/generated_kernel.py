"""Print the C++ that the factory generates for T = exp(-L) on CUDA. This needs no GPU."""

# region book:example
import warp as wp

from xraygrad_kernels.elementwise.loop_source import LoopSource
from xraygrad_kernels.elementwise.program import Operand, Program, Role
from xraygrad_kernels.transmission.beer_lambert import TRANSMIT

L, T = (Operand(name, Role.ELEMENT, wp.float32) for name in ("L", "out_T"))
source = LoopSource(Program(TRANSMIT, wp.float32, inputs=(L,), outputs=(T,), cuda=True))
for part in (source.load, source.get, source.put, source.store):
    print(f"// {part.__name__}\n{part()}")
# endregion book:example
