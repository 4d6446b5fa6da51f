"""Formats a diagnosis as text, and as JSON."""

import textwrap
from dataclasses import asdict
from typing import Any

from autosolve.analysis.description import describe
from autosolve.analysis.offload import offloaded_of
from autosolve.diagnosis.findings import Diagnosis
from autosolve.diagnosis.runs import PlannedRun
from autosolve.report.summary import WIDTH, memory_parts, range_text
from autosolve.report.tables import table
from costmodels.units import format_bytes, format_flops, format_seconds

_LIMITS = {
    "compute": "Compute (matrix products and attention)",
    "memory": "The device's memory bandwidth (elementwise operators, copies and the optimizer)",
    "launches": "Launching kernels from Python, while the device waits",
    "link": "The link between a machine's devices",
    "network": "The network between machines",
    "host": "The host (transfers to it, and the optimizer's step there)",
    "disk": "The disk",
    "pipeline": "Waiting in the pipeline",
}


def _rates(run: PlannedRun, step_time: float) -> dict[str, float | None]:
    work = run.work
    return {
        "step_time": step_time,
        "samples_per_second": work.samples / step_time,
        "tokens_per_second": work.tokens / step_time or None,
        "flops_per_second": work.flops / step_time,
    }


def as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    run, measured = diagnosis.run, diagnosis.measured_step_time
    offloaded = offloaded_of(run.context, run.evaluated)
    return {
        "framework": run.setup.framework.name,
        "recipe": run.recipe and asdict(run.recipe),
        "offload": run.offload.name,
        "batch": run.work.samples,
        **_rates(run, run.step_time),
        "step_time_range": run.likely_range,
        "flops": run.flops,
        "recomputed_flops": run.recomputed_flops,
        "measured": measured and _rates(run, measured),
        "verdict": diagnosis.verdict,
        "bottleneck": run.bottleneck,
        "seconds": run.seconds,
        "peak_memory": run.evaluated.peak_memory,
        "host_memory": offloaded.host_memory if offloaded else 0,
        "disk_space": offloaded.disk_space if offloaded else 0,
        "changes": [
            {"kind": kind, "change": text, "gain": gain, "peak_memory": changed.evaluated.peak_memory}
            | _rates(changed, changed.step_time)
            | {"step_time_range": changed.likely_range}
            for kind, text, changed, gain in diagnosis.changes
        ],
        "notes": list(diagnosis.notes),
    }


def as_text(diagnosis: Diagnosis) -> str:
    run, step_time = diagnosis.run, diagnosis.run.step_time
    ranked = sorted(run.seconds.items(), key=lambda pair: -pair[1])
    parts = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in ranked if seconds)
    rows = [
        ("Cluster", run.context.options.cluster.describe()),
        ("Run", f"batch {run.work.samples}: {describe(run.evaluated)}; under {run.setup.framework.name}"),
        ("Expected", f"{_throughput(run, step_time)}; {range_text(run.likely_range)}"),
        *_measured(diagnosis),
        ("Limit", f"{_LIMITS[run.bottleneck]}: {ranked[0][1] / step_time:.0%} of the step ({parts})"),
        *_memory(run),
        ("FLOPs", _flops(run)),
        *(("Note", note) for note in diagnosis.notes),
    ]
    head = [
        textwrap.fill(text, WIDTH, initial_indent=f"{label:10}", subsequent_indent=" " * 10, break_long_words=False)
        for label, text in rows
    ]
    changes = [
        [
            text,
            f"{gain:+.{1 if gain > 0.01 else 2}%}",
            _rate(changed, changed.step_time),
            format_bytes(changed.evaluated.peak_memory),
        ]
        for _, text, changed, gain in diagnosis.changes
    ]
    lines = table(["What helps", "Gain", "Throughput", "Memory"], changes, (1, 2, 3))
    return "\n".join([*head, "", *(lines if changes else ["None of the usual changes helps. Try autosolve search."])])


def _rate(run: PlannedRun, step_time: float) -> str:
    work = run.work
    rate, unit = (work.tokens or work.samples) / step_time, "tokens" if work.tokens else "samples"
    return f"{rate:{',.0f' if rate >= 100 else '.3g'}} {unit}/s"


def _throughput(run: PlannedRun, step_time: float) -> str:
    flops = format_flops(run.work.flops / step_time)
    return f"{format_seconds(step_time)} a step, {_rate(run, step_time)} in all, {flops} a device"


def _measured(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    run, measured = diagnosis.run, diagnosis.measured_step_time
    if measured is None:
        return []
    expected, limit = run.step_time, run.seconds[run.bottleneck]
    if diagnosis.verdict == "in line":
        verdict = (
            f"In line: {expected / measured:.0%} of the expected throughput, within a factor of {diagnosis.tolerance}."
        )
    elif diagnosis.verdict == "slower":
        verdict = f"Slower than expected, by a factor of {measured / expected:.1f}. "
        if run.bottleneck in ("disk", "host", "link", "network"):
            factor = 1 + (measured - expected) / limit
            verdict += f"A {run.bottleneck} {factor:.1f} times slower than stated would explain it: "
        else:
            verdict += "Look for time outside the step, as in loading data, and "
        verdict += "measure the hardware with autosolve calibrate."
    else:
        verdict = (
            f"Faster than expected, by a factor of {expected / measured:.1f}. Check the batch, the precision, the "
            "cluster's figures, and which FLOPs were counted."
        )
    shortest, longest = run.likely_range
    if diagnosis.verdict != "in line" and shortest <= measured <= longest:
        verdict += " It is still in the likely range, so the prediction may be what is off."
    return [("Measured", _throughput(run, measured)), ("Verdict", verdict)]


def _memory(run: PlannedRun) -> list[tuple[str, str]]:
    pairs = ((simulation, stage.plan.spec.memory) for stage in run.evaluated.stages for simulation in stage.simulations)
    fullest, limit = max(pairs, key=lambda pair: pair[0].peak_memory)
    device = f"{format_bytes(fullest.peak_memory)} of {format_bytes(limit)} ({memory_parts(fullest.bytes)})"
    host = disk = "nothing is offloaded to it"
    if offloaded := offloaded_of(run.context, run.evaluated):
        host = f"{format_bytes(offloaded.host_memory)} of {format_bytes(offloaded.host_limit)} a machine"
        disk = f"{format_bytes(offloaded.disk_space)} a machine" if offloaded.disk_space else disk
    return [("Device", device), ("Host", host), ("Disk", disk)]


def _flops(run: PlannedRun) -> str:
    model, recomputed = (format_flops(count).removesuffix("/s") for count in (run.flops, run.recomputed_flops))
    text = f"Counted are matrix products, convolutions and attention, forward and backward: {model} a step"
    if not run.recomputed_flops:
        return f"{text}. Nothing that has FLOPs is recomputed."
    rate = format_flops(run.flops / run.context.options.cluster.size / run.step_time)
    return f"{text}, plus {recomputed} of recomputation. Without recomputation the expected rate is {rate} a device."
