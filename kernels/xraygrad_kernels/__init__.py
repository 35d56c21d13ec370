"""The device code of xraygrad. It is private: the compatibility promise does not cover it.

``runtime``, ``math`` and ``elementwise`` are shared. Each of the other modules serves one family of
operators, and no family imports another. These words have one meaning throughout:

argument block
    The struct of addresses and numbers that is a kernel's only parameter. It is always ``a``.
work item
    One value of ``wp.tid()``: a thread on CUDA, and one turn of a loop on the CPU.
lane
    One of the elements that a work item handles side by side, or one of the threads that do so.
run
    A fixed number of terms that are summed in the arrays' own type before they join an FP64 total.
partials
    FP64 partial sums in the workspace, which are added up afterwards in a fixed order.
seed
    The cotangent of an output, which a vector-Jacobian product (VJP) takes back to the inputs.
domain
    The set of values that an input may hold. An element outside it is an *offender*.
real
    The floating-point type in which a kernel computes, float32 or float64.
accumulate
    Add the result to what the output array holds, instead of overwriting it.

Arrays are passed by address, and are contiguous. An optional array that is absent has address 0.
"""
