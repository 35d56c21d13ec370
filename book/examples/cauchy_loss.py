"""Define a loss that ignores outliers, and check its derivative."""

# region book:define
import numpy as np
import warp as wp

import xraygrad as xg


@wp.func
def value(input: wp.Float, target: wp.Float, scale: wp.Float):
    z = (input - target) / scale
    return wp.log(type(z)(1) + z * z)


@wp.func
def derivative(input: wp.Float, target: wp.Float, scale: wp.Float):
    d = input - target
    in_input = (d + d) / (scale * scale + d * d)
    return wp.vector(in_input, -in_input)  # the derivatives in input and in target


cauchy = xg.define_loss(
    "cauchy", value, derivative, parameters={"scale": 1.0}, domains={"scale": "(0, inf)"}
)
# endregion book:define

# region book:check
x, target = (wp.array(values, requires_grad=True) for values in (np.linspace(-3, 3, 7), np.ones(7)))
xg.check_gradient(lambda: cauchy(x, target), [x, target])
print(cauchy(x, target, reduction="sum").numpy())
# endregion book:check
