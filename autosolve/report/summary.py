"""Formats a plan as text that fits on one screen, and as JSON."""

import itertools
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from torch.distributed.tensor import Placement, Shard

from autosolve.report.facts import ExpertLayers, Facts, Offloaded
from autosolve.report.tables import table
from autosolve.space.blocks import family
from costmodels.units import format_bytes, format_flops, format_seconds

WIDTH = 110
MAX_PARAMETER_ROWS = 16
MAX_COLLECTIVE_ROWS = 8
MAX_STAGE_ROWS = 18
MAX_EXPERT_ROWS = 4
MAX_LAYERS_TEXT = 60
NOTED_FILL = 0.8  # of the memory limit, above which the peak under accumulation gets a note
STAGE_HEADER = ["Stage", "Ranks", "Device", "Mesh", "Samples", "Busy", "Memory", "Layers"]


def placements_text(placements: Sequence[Placement]) -> list[str]:
    return [f"S{placement.dim}" if isinstance(placement, Shard) else "R" for placement in placements]


def as_json(plan: Facts) -> dict[str, Any]:
    numbers = ("step_time", "peak_memory", "flops", "cost", "bound", "gap", "timings")
    records = ("operators", "collectives", "fallbacks", "stages")
    return {
        "mesh": plan.mesh,
        "recipe": plan.recipe and asdict(plan.recipe),
        "placements": {name: placements_text(placements) for name, placements in plan.placements.items()},
        **{name: getattr(plan, name) for name in numbers},
        "step_time_range": plan._details.step_time_range,
        **{name: [vars(record) for record in getattr(plan, name)] for name in records},
        "experts": [vars(layers) for layers in plan._details.experts],
    }


def range_text(likely: Sequence[float]) -> str:
    return f"likely {' to '.join(map(format_seconds, likely))}"


def likely_factors(plan: Facts) -> list[float]:
    """Returns the plan's likely range as multiples of its predicted step, or nothing if it has none."""
    return [seconds / plan.step_time for seconds in plan._details.step_time_range or () if plan.step_time]


def factors_text(plan: Facts) -> str:
    return " to ".join(f"{factor:.2f}" for factor in likely_factors(plan))


def memory_parts(parts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items())


def headline(plan: Facts) -> list[tuple[str, str]]:
    """Returns the labels and texts of the rows at the top of a printed plan."""
    details = plan._details
    count = sum(map(math.prod, details.parameters.values()))
    times = ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in details.seconds.items())
    rate = plan.flops / plan.step_time if plan.step_time else 0.0
    devices = sum(len(stage.ranks) for stage in plan.stages)
    likely = f"; {range_text(details.step_time_range)}" if details.step_time_range else ""
    proof = f"cost {format_seconds(plan.cost)}, bound {format_seconds(plan.bound)}"
    return [
        ("Model", f"{details.model}, {count:,} parameters"),
        ("Cluster", details.hardware),
        ("Mesh", _mesh_and_description(plan)),
        ("Step", f"{format_seconds(plan.step_time)} ({times}){likely}"),
        ("Rate", f"{format_flops(rate / devices)} a device, {rate / details.peak_flops:.0%} of peak"),
        (
            "Memory",
            f"{format_bytes(plan.peak_memory)} of {format_bytes(details.memory_limit)} ({memory_parts(details.bytes)})",
        ),
        *(("Experts", experts_text(layers)) for layers in details.experts[:MAX_EXPERT_ROWS]),
        *([("Offload", offload_text(details.offloaded))] if details.offloaded else []),
        ("Gap", f"{plan.gap:.2%} ({proof}), planned in {format_seconds(sum(plan.timings.values()))}"),
        *(("Note", note) for note in (*details.notes, *_accumulation_note(plan), *_fallback_note(plan))),
    ]


def labelled(rows: Iterable[tuple[str, str]], indent: int = 9) -> list[str]:
    """Returns each row's text wrapped to the screen's width, after its label."""
    return [
        textwrap.fill(
            text,
            WIDTH,
            initial_indent=label.ljust(indent),
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for label, text in rows
    ]


def as_text(plan: Facts) -> str:
    return "\n".join(
        [*labelled(headline(plan)), "", *_stages(plan), *_placements(plan), "", *_collectives(plan), *_deepspeed(plan)]
    )


def experts_text(layers: ExpertLayers) -> str:
    where = f"{layers.module or 'The model'}{f' (x{layers.layers})' * (layers.layers > 1)}: a rank computes "
    where += f"{layers.on_a_rank} of {layers.experts}" if layers.on_a_rank < layers.experts else f"all {layers.experts}"
    where += f", with their matrices split over {layers.matrices_axis}" * bool(layers.matrices_axis)
    if not layers.axis:
        return f"{where}. No token travels."
    return (
        f"{where}. Tokens travel among {layers.ep} ranks over {layers.axis}, in {layers.all_to_alls:,} all-to-alls a "
        f"step ({format_bytes(layers.bytes)}, {format_seconds(layers.seconds)} hidden or not). A rank takes "
        f"{layers.capacity:,} rows at a time; uneven routing adds rounds."
    )


def offload_text(offloaded: Offloaded) -> str:
    host = f"{format_bytes(offloaded.host_memory)} of {format_bytes(offloaded.host_limit)} host memory"
    disk = f" and {format_bytes(offloaded.disk_space)} of disk" if offloaded.deepspeed else ""
    return f"{offloaded.kind}: {host}{disk} a machine. Its times are estimates, not checked against measurements."


def deepspeed_text(plan: Facts) -> str:
    return plan._details.offloaded.deepspeed if plan._details.offloaded else ""


def _deepspeed(plan: Facts) -> list[str]:
    text = deepspeed_text(plan)
    return ["", "NVMe offload runs under DeepSpeed. Set nvme_path in this configuration:", text] if text else []


def _accumulation_note(plan: Facts) -> list[str]:
    peak = plan._details.accumulated_peak or 0
    if peak <= max(1.01 * plan.peak_memory, NOTED_FILL * plan._details.memory_limit):
        return []
    return [
        f"The peak is {format_bytes(peak)} when gradients are accumulated over several calls. If the optimizer steps "
        "after every call, accumulation=False gives that room back."
    ]


def _fallback_note(plan: Facts) -> list[str]:
    seconds: dict[str, float] = defaultdict(float)
    for operator in plan.fallbacks:
        seconds[operator.name] += operator.seconds
    costliest = sorted(seconds, key=seconds.__getitem__, reverse=True)
    listed = ", ".join(f"{name} ({format_seconds(seconds[name])})" for name in costliest[:4])
    more = f" and {len(costliest) - 4} more" if len(costliest) > 4 else ""
    return [f"Replicated for want of a rule: {listed}{more}."] if costliest else []


def ranks_text(ranks: Iterable[int]) -> str:
    """Returns the ranks with consecutive ones as ranges, as in "0-7, 12"."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def stage_rows(plan: Facts) -> list[list[str]]:
    """Returns a table row for each run of a stage's ranks that have the same device and figures."""
    details = plan._details
    devices = [name for name, count in details.devices for _ in range(count)]
    rows = []
    for index, (stage, layers) in enumerate(zip(plan.stages, details.layers)):
        mesh = "x".join(str(size) for size in stage.mesh.values() if size > 1) or "1"
        figures = zip(map(devices.__getitem__, stage.ranks), stage.samples, stage.busy_time, stage.peak_memory)
        for (device, samples, busy, memory), run in itertools.groupby(zip(stage.ranks, figures), lambda pair: pair[1]):
            where = [str(index), ranks_text(rank for rank, *_ in run), device, mesh]
            short = textwrap.shorten(layers, MAX_LAYERS_TEXT, placeholder=" ...")
            rows.append([*where, str(samples), format_seconds(busy), format_bytes(memory), short])
    return rows


def _stages(plan: Facts) -> list[str]:
    if not (rows := stage_rows(plan)):
        return []
    devices = [name for name, count in plan._details.devices for _ in range(count)]
    shown = rows if len(rows) <= MAX_STAGE_ROWS else [*rows[: MAX_STAGE_ROWS - 2], ["..."] + [""] * 7, rows[-1]]
    lines = table(STAGE_HEADER, shown, (4, 5, 6))
    if idle := sorted(set(range(len(devices))).difference(*(stage.ranks for stage in plan.stages))):
        kinds = ", ".join(dict.fromkeys(devices[rank] for rank in idle))
        lines.append(f"Idle: rank{'s' * (len(idle) > 1)} {ranks_text(idle)} ({kinds})")
    return [*lines, ""]


def ranking_text(plans: Sequence[Facts]) -> str:
    rows = [
        [
            str(place),
            format_seconds(plan.step_time),
            format_bytes(plan.peak_memory),
            str(sum(len(stage.ranks) for stage in plan.stages)),
            _mesh_and_description(plan),
        ]
        for place, plan in enumerate(plans, 1)
    ]
    places = defaultdict(list)
    for place, plan in enumerate(plans, 1):
        places[factors_text(plan)].append(place)
    likely = [
        f"A real step is likely to take {factors} times as long{f' for #{ranks_text(own)}' * (len(places) > 1)}."
        for factors, own in places.items()
        if factors
    ]
    return "\n".join([*table(["#", "Step", "Memory", "Devices", "Plan"], rows, (0, 1, 2, 3)), *likely])


def _mesh_and_description(plan: Facts) -> str:
    """Returns the mesh without its axes of size 1, followed by the plan in words."""
    mesh = " x ".join(f"{name}={size}" for name, size in plan.mesh.items() if size > 1)
    return f"{mesh}: {plan._details.amounts_to}" if mesh else plan._details.amounts_to


def _placements(plan: Facts) -> list[str]:
    counts: Counter[tuple[str, tuple[int, ...], tuple[Placement, ...]]] = Counter()
    first_names = {}
    for name, shape in plan._details.parameters.items():
        counts[key := (family(name), shape, plan.placements[name])] += 1
        first_names[key] = name
    largest = set(sorted(counts, key=lambda key: -counts[key] * math.prod(key[1]))[:MAX_PARAMETER_ROWS])
    rows = [
        [
            f"{key[0]} (x{count})" if count > 1 else first_names[key],
            "x".join(map(str, key[1])),
            *placements_text(key[2]),
        ]
        for key, count in counts.items()
        if key in largest
    ]
    mesh = max((stage.mesh for stage in plan.stages), key=lambda mesh: (len(mesh), math.prod(mesh.values())))
    is_shown = [True, True, *(size > 1 for size in mesh.values())]
    header, *cells = (
        list(itertools.compress([*row, *[""] * len(mesh)], is_shown)) for row in (["Parameter", "Shape", *mesh], *rows)
    )
    lines = table(header, cells)
    if hidden := sum(count for key, count in counts.items() if key not in largest):
        lines.append(f"and {hidden} smaller ones, in plan.placements")
    return lines


def _collectives(plan: Facts) -> list[str]:
    groups = defaultdict(list)
    for collective in plan.collectives:
        groups[collective.kind, collective.axis].append(collective)
    totals = sorted(
        ((sum(collective.seconds for collective in group), key) for key, group in groups.items()), reverse=True
    )
    rows = [
        [
            *key,
            str(len(groups[key])),
            format_bytes(sum(collective.bytes for collective in groups[key])),
            format_seconds(seconds),
        ]
        for seconds, key in totals[:MAX_COLLECTIVE_ROWS]
    ]
    if rest := totals[MAX_COLLECTIVE_ROWS:]:
        others = [collective for _, key in rest for collective in groups[key]]
        size = format_bytes(sum(collective.bytes for collective in others))
        rows.append(["others", "", str(len(others)), size, format_seconds(sum(seconds for seconds, _ in rest))])
    return table(["Collective", "Axis", "Count", "Bytes", "Time"], rows, (2, 3, 4)) if rows else ["No collectives."]
