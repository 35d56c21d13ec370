"""The Fourier model beside Joseph's, and filtered backprojection beside ToMoBAR's."""

import warp as wp
from bench_projection import cone_scan, setting
from timing import agree, race

import xraygrad as xg


def pairs(report, device, size, views, target, label="", slices=64):
    volume, angles, *joseph = setting(slices, size, views, device)
    geometry = xg.ParallelBeam(angles, size, model="fourier")
    forward = xg.plan(xg.project, volume, geometry)
    fourier = forward, xg.plan(xg.backproject, forward.run(), geometry, shape=volume.shape)
    contenders = {
        "fourier": lambda: [plan.run() for plan in fourier],
        "joseph": lambda: [plan.run() for plan in joseph],
    }
    times = race(contenders, batches=3)
    # Joseph's adjoint has some moiré.
    for ours, theirs, tolerance in zip(fourier, joseph, (1e-3, 1e-2), strict=True):
        samples = (wp.to_torch(plan.result)[::9].cpu() for plan in (ours, theirs))
        agree(*samples, tolerance, "the Fourier model", show=True)
    work = f"{label}Fourier pair, {size}² × {slices}, {views} views"
    report.add(work, times["fourier"], "our Joseph pair", times["joseph"], target)


def filtered(report, device, size=1024, slices=128, views=900):
    import cupy
    from tomobar.methodsDIR_CuPy import RecToolsDIRCuPy

    volume, angles, forward, _ = setting(slices, size, views, device)
    plans = {
        model: xg.plan(
            xg.fbp,
            forward.result,
            xg.ParallelBeam(angles, size, model=model),
            shape=volume.shape,
            window="shepp-logan",
        )
        for model in ("fourier", "joseph")
    }
    sinograms = cupy.ascontiguousarray(cupy.asarray(forward.result).transpose(1, 0, 2))
    tools = RecToolsDIRCuPy(size, 0, slices, 0.0, angles.astype("f4"), size, device_projector=0)
    # By default it spares memory, slice by slice. Without that it is faster.
    routes = {"default": {}, "whole": {"min_mem_usage_filter": False, "min_mem_usage_ifft2": False}}
    contenders = {model: plan.run for model, plan in plans.items()}
    for route, options in routes.items():
        contenders[route] = lambda options=options: tools.FOURIER_INV(sinograms, **options)
    times = race(contenders, batches=3)
    truth = volume.numpy()[::37, 200:-200, 200:-200]
    theirs = tools.FOURIER_INV(sinograms)[::37, 200:-200, 200:-200].get()
    theirs = theirs[:, ::-1] * truth.sum() / theirs.sum()  # Its rows run along +y, in its own unit.
    agree(theirs, truth, 3e-2, "ToMoBAR", show=True)
    for model, target in (("fourier", 5.0), ("joseph", None)):
        agree(plans[model].result.numpy()[::37, 200:-200, 200:-200], truth, 1e-2, "fbp", show=True)
        work = f"fbp, {model.title()} model, {size}² × {slices}, {views} views"
        report.add(work, times[model], "ToMoBAR", min(times[route] for route in routes), target)


def feldkamp(report, device, size=512):
    volume, geometry = cone_scan(size, device)
    projections = xg.project(volume, geometry)
    gradient = {"seed": volume, "out_grad_projections": wp.empty_like(projections)}
    plans = {
        "fbp": xg.plan(xg.fbp, projections, geometry, shape=volume.shape),
        "fbp_vjp": xg.plan(xg.fbp_vjp, projections, geometry, **gradient),
        "backproject": xg.plan(xg.backproject, projections, geometry, shape=volume.shape),
    }
    times = race({name: plan.run for name, plan in plans.items()}, batches=3)
    for name in ("fbp", "fbp_vjp"):
        work = f"{name}, a cone of 512³, 512 views"
        report.add(work, times[name], "our backproject", times["backproject"])


def cuda(report, device):
    pairs(report, device, 1024, 900, 6.0)
    pairs(report, device, 2048, 1500, 12.0)
    filtered(report, device)
    feldkamp(report, device)


def cpu(report, device):
    pairs(report, device, 512, 512, 5.0, label="CPU: ")
