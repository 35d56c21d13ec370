"""The built-in losses: each is a formula, its derivative, its domains and its docstring."""

from typing import Any

from xraygrad._core.recipe import CONDITIONED
from xraygrad._ops.losses.define import LossOperator, define_loss
from xraygrad._ops.losses.sigma_floor import sigma_floor
from xraygrad_kernels.losses import probability, regression, rice


def _built_in(
    kernels: Any, name: str, doc: str, chapter: str = "losses", **options: Any
) -> LossOperator:
    value, slopes = getattr(kernels, name), getattr(kernels, f"{name}_derivatives")
    options |= {"doc": f"{doc}\n\nSee :doc:`/{chapter}`.", "error_bound": CONDITIONED.error_bound}
    return define_loss(name, value, slopes, **options)


mse = _built_in(regression, "mse", "The squared error, (input - target)².")

l1 = _built_in(regression, "l1", "The size of input - target. Where they are equal, slope 0.")

# region book:huber
huber = _built_in(
    regression,
    "huber",
    "½d² up to a size of ``delta``, then straight on at that slope; d = input - target.",
    parameters={"delta": 1.0},
    domains={"delta": "(0, inf)"},
)
# endregion book:huber

smooth_l1 = _built_in(
    regression,
    "smooth_l1",
    "½d²/beta up to a size of ``beta``, then straight on at slope 1; d = input - target.",
    parameters={"beta": 1.0},
    domains={"beta": "(0, inf)"},
)

gaussian_nll = _built_in(
    regression,
    "gaussian_nll",
    "½(log v + (input - target)²/v) with v = max(var, eps), plus ½log 2π if ``full``.\n\n"
    "``var`` has the input's shape, or that shape with its last axis dropped or of length 1, or is "
    "a number. Its gradient is taken at v, so a variance below ``eps`` can still recover.",
    parameters={"full": False, "eps": 1e-6},
    domains={"var": "[0, inf)", "eps": "[0, inf)"},
)

gaussian_xray_nll = _built_in(
    regression,
    "gaussian_xray_nll",
    "½((f_obs - f_calc)/s)² + log s + ½log 2π, with s = max(sigma, sigma_floor).\n\n"
    "Only ``f_calc`` is differentiable. The floor is a number or a one-element array; by default "
    "each call computes :func:`sigma_floor` of all the sigmas, masked or not.",
    parameters={"sigma_floor": (sigma_floor, "sigma")},
    domains={
        "sigma": (regression.floored_sigma, "positive, as the floor is not: mask it out"),
        "sigma_floor": "[0, inf)",
    },
    differentiable=["f_calc"],
    reductions=["sum", "mean", "none"],
    positional=["mask"],
)

bce = _built_in(
    probability,
    "bce",
    "Binary cross-entropy of probabilities: -target·log p - (1 - target)·log q.\n\n"
    "p = input and q = 1 - input are each clamped to [eps, 1 - eps], in the gradient too.",
    parameters={"eps": 1e-7},
    domains={"input": "[0, 1]", "target": "[0, 1]", "eps": "(0, 0.5]"},
)

bce_with_logits = _built_in(
    probability,
    "bce_with_logits",
    "pos_weight·target·softplus(-input) + (1 - target)·softplus(input).\n\n"
    "The input may be infinite. ``pos_weight`` is a number or has the input's trailing shape.",
    parameters={"pos_weight": 1.0},
    domains={"input": "[-inf, inf]", "target": "[0, 1]", "pos_weight": "[0, inf)"},
)

soft_margin = _built_in(probability, "soft_margin", "softplus(-target·input), for labels of ±1.")

kl_div = _built_in(
    probability,
    "kl_div",
    "target·(log target - input) for log-probabilities ``input``, and 0 where target ≤ 0.\n\n"
    "With ``log_target``, the target is a logarithm too. The input may be -inf. The reduction "
    '``"batchmean"`` divides the sum by the length of the first axis.',
    parameters={"log_target": False},
    domains={"input": "[-inf, inf)"},
    reductions=["mean", "sum", "none", "batchmean"],
)

poisson_nll = _built_in(
    probability,
    "poisson_nll",
    "e^input - target·input, or without ``log_input``, input - target·log(input + eps).\n\n"
    "``full`` adds Stirling's approximation of log(target!) where the target is above 1.",
    parameters={"log_input": True, "full": False, "eps": 1e-8},
    domains=lambda log_input, full: {
        "input": "(-inf, inf)" if log_input else "[0, inf)",
        "target": "[0, inf)",
        "eps": "[0, inf)",
    },
)

rice_xray_nll = _built_in(
    rice,
    "rice_xray_nll",
    "The negative log-likelihood of the amplitude ``f_obs``, whose structure factor is that of the "
    "model, of amplitude ``f_calc``, plus a Gaussian error of this ``variance``.\n\n"
    "``centric`` is bool or uint8, and true where symmetry confines that error to a line. The "
    "acentric density is 0 at ``f_obs`` = 0, so there its factor ``f_obs`` is left out.",
    chapter="refinement",
    domains={"f_obs": "[0, inf)", "f_calc": "[0, inf)", "variance": "(0, inf)", "centric": "bool"},
    differentiable=["f_calc", "variance"],
    reductions=["sum", "mean", "none"],
    positional=["mask"],
)

mse_vjp = mse.vjp
rice_xray_nll_vjp = rice_xray_nll.vjp
l1_vjp = l1.vjp
huber_vjp = huber.vjp
smooth_l1_vjp = smooth_l1.vjp
gaussian_nll_vjp = gaussian_nll.vjp
gaussian_xray_nll_vjp = gaussian_xray_nll.vjp
bce_vjp = bce.vjp
bce_with_logits_vjp = bce_with_logits.vjp
soft_margin_vjp = soft_margin.vjp
kl_div_vjp = kl_div.vjp
poisson_nll_vjp = poisson_nll.vjp
