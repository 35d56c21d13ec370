"""The losses' definitions in mpmath and in PyTorch, with inputs from the middle of each domain."""

import mpmath as mp
import numpy as np
import torch
from torch.nn import functional


def softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def sigmoid(x):
    return mp.exp(-softplus(-x))


def times(weight, x):
    return weight * x if weight else mp.mpf(0)


def bce(x, t, eps=1e-7):
    with mp.workdps(400):
        eps = mp.mpf(eps)
        p, q = (min(max(v, eps), 1 - eps) for v in (x, 1 - x))
        return -t * mp.log(p) - (1 - t) * mp.log(q), (1 - t) / q - t / p, mp.log(q / p)


def bce_with_logits(x, t, pos_weight=1):
    value = times(pos_weight * t, softplus(-x)) + times(1 - t, softplus(x))
    slope = (1 - t) * sigmoid(x) - pos_weight * t * sigmoid(-x)
    return value, slope, (pos_weight - 1) * softplus(-x) - x if mp.isfinite(x) else -x


def soft_margin(x, t):
    return softplus(-t * x), -t * sigmoid(-t * x), -x * sigmoid(-t * x)


def kl_div(x, t, log_target=False):
    if log_target:
        return mp.exp(t) * (t - x), -mp.exp(t), mp.exp(t) * (t - x + 1)
    return (t * (mp.log(t) - x), -t, mp.log(t) + 1 - x) if t > 0 else (mp.mpf(0),) * 3


def poisson_nll(x, t, log_input=True, full=False, eps=1e-8):
    rate, log_rate = (mp.exp(x), x) if log_input else (x, mp.log(x + eps))
    value, slope = rate - t * log_rate, rate - t if log_input else 1 - t / (x + eps)
    if full and t > 1:
        stirling = t * mp.log(t) - t + mp.log(2 * mp.pi * t) / 2
        return value + stirling, slope, mp.log(t) + 1 / (2 * t) - log_rate
    return value, slope, -log_rate


def gaussian_nll(x, t, var, full=False, eps=1e-6):
    v, d = max(var, mp.mpf(eps)), x - t
    value = (mp.log(v) + d * d / v + full * mp.log(2 * mp.pi)) / 2
    return value, d / v, -d / v, (1 / v - (d / v) ** 2) / 2


def huber(x, t, delta=1):
    d = x - t
    slope = min(max(d, -delta), delta)
    return d * d / 2 if abs(d) < delta else delta * (abs(d) - mp.mpf(delta) / 2), slope, -slope


def smooth_l1(x, t, beta=1):
    return tuple(mp.mpf(v) / beta for v in huber(x, t, beta))


def mse(x, t):
    return (x - t) ** 2, 2 * (x - t), 2 * (t - x)


def l1(x, t):
    return abs(x - t), mp.sign(x - t), mp.sign(t - x)


def gaussian_xray_nll(f_obs, f_calc, sigma, sigma_floor):
    s, d = max(sigma, mp.mpf(sigma_floor)), f_obs - f_calc
    return (d / s) ** 2 / 2 + mp.log(s) + mp.log(2 * mp.pi) / 2, -d / s**2


#: Each loss under every combination of its switches, and with its numbers off their defaults.
VARIANTS = [
    ("bce", {"eps": 2.0**-20}),
    ("bce_with_logits", {}),
    ("bce_with_logits", {"pos_weight": 2.5}),
    ("soft_margin", {}),
    *(("kl_div", {"log_target": on}) for on in (False, True)),
    *(
        ("poisson_nll", {"log_input": on, "full": full, "eps": 2.0**-26})
        for on in (False, True)
        for full in (False, True)
    ),
    *(("gaussian_nll", {"full": full, "eps": 0.25}) for full in (False, True)),
    ("smooth_l1", {"beta": 0.375}),
    ("huber", {"delta": 1.75}),
    ("mse", {}),
    ("l1", {}),
    ("gaussian_xray_nll", {"sigma_floor": 0.25}),
]
IDS = ["-".join([name, *(f"{k}={v:.3g}" for k, v in given.items())]) for name, given in VARIANTS]


def input_names(name):
    if name == "gaussian_xray_nll":
        return ["f_obs", "f_calc", "sigma"]
    return ["input", "target", "var"][: 2 + (name == "gaussian_nll")]


def fitted_names(name):
    return ["f_calc"] if name == "gaussian_xray_nll" else input_names(name)


def ordinary_inputs(name, options, shape, rng):
    x, t = rng.normal(0, 1.5, (2, *shape))
    chance, positive = rng.uniform(0.02, 0.98, (2, *shape)), rng.uniform(0.05, 4, (2, *shape))
    return {
        "bce": [*chance],
        "bce_with_logits": [x, chance[0]],
        "kl_div": [-positive[0], -positive[1] if options.get("log_target") else chance[0]],
        "poisson_nll": [x if options.get("log_input", True) else positive[0], positive[1]],
        "gaussian_nll": [x, t, positive[0]],
        "gaussian_xray_nll": [x, t, positive[0]],
    }.get(name, [x, t])


def torch_loss(name, tensors, reduction, **options):
    if name == "gaussian_xray_nll":
        f_obs, f_calc, sigma = tensors
        s = sigma.clamp(min=options["sigma_floor"])
        terms = 0.5 * ((f_obs - f_calc) / s) ** 2 + s.log() + 0.9189385332046727
        return terms if reduction == "none" else getattr(terms, reduction)()
    if name == "soft_margin" and tensors[1].requires_grad:
        # PyTorch has no gradient in the target, but the loss depends only on the product.
        product = tensors[0] * tensors[1]
        return functional.soft_margin_loss(product, torch.ones_like(product), reduction=reduction)
    if name == "bce":
        options.pop("eps", None)
    if "pos_weight" in options:
        options["pos_weight"] = torch.tensor(np.asarray(options["pos_weight"]))
    spelled = name.replace("bce", "binary_cross_entropy")
    function = getattr(functional, spelled, None) or getattr(functional, f"{name}_loss")
    return function(*tensors, reduction=reduction, **options)


def hessian(name, *x, **options):
    """Each pair of fitted inputs' second derivative, by differences of the exact gradient.

    A clamp passes derivatives straight through.
    """
    x, gradient = list(x), globals()[name]
    if name == "bce":
        with mp.workdps(400):
            x[0] = min(max(x[0], mp.mpf(options["eps"])), 1 - mp.mpf(options["eps"]))
        options = {"eps": 0}
    elif name == "gaussian_nll":
        x[2], options = max(x[2], mp.mpf(options["eps"])), {"eps": 0}
    rows = []
    with mp.workdps(400):
        for k in map(input_names(name).index, fitted_names(name)):
            step = (abs(x[k]) or mp.mpf(10) ** -60) * mp.mpf(10) ** -100
            above, below = (
                gradient(*x[:k], x[k] + h, *x[k + 1 :], **options)[1:] for h in (step, -step)
            )
            rows.append([(a - b) / (2 * step) for a, b in zip(above, below, strict=True)])
    return rows
