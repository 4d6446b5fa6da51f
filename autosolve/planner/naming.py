"""A solved program in the words that people use for parallelism by hand."""

from collections import Counter, defaultdict
from dataclasses import replace

from autosolve.planner.workbench import Candidate, Workbench
from autosolve.program.instructions import Compute, Instruction, Program, Start
from autosolve.space.recipes import Recipe
from autosolve.space.strategies import Cut, Option

_RECOMPUTED = {"full": "", "selective": " but for products with weights", "cheap": " but for products and attention"}


def heaviest(computes: list[Compute]) -> list[Compute]:
    """Forward's matrix products, or all of forward if it has none."""
    forward = [one for one in computes if not one.operation.backward]
    return [one for one in forward if flops_of(one)] or forward


def flops_of(compute: Compute) -> float:
    rule = compute.splitting.rule
    return rule.kernel(rule.sizes).flops if rule.kernel else 0


def role_of(compute: Compute, option: Option) -> str | None:
    """ "batch", "sequence", "" for any other factor, or `None` if nothing is cut."""
    return compute.splitting.roles[option] if isinstance(option, Cut) else None


def amounts_to(bench: Workbench, candidate: Candidate, computes: list[Compute]) -> str:
    ways: dict[str, list[str]] = defaultdict(list)
    for axis, (name, size) in enumerate(bench.options.axes.items()):
        seconds: dict[str | None, float] = defaultdict(float)
        for one in heaviest(computes):
            seconds[role_of(one, one.strategy[axis])] += one.seconds
        role = max(seconds, key=seconds.__getitem__, default=None)
        way = {None: "replicated", "batch": "data parallel", "sequence": "context parallel"}.get(
            role, "tensor parallel"
        )
        if role in ("batch", "sequence") and (zero := _zero_stage(candidate.fitted.program, axis)):
            zero = (bench.options.recipe and bench.options.recipe.zero) or zero
            way = f"ZeRO-{zero}" if role == "batch" else f"{way} with ZeRO-{zero}"
        if size > 1:
            ways[way].append(name)
    phrases = [f"{way} over {' and '.join(names)}" for way, names in ways.items()] or ["one device"]
    for mode, count in Counter(candidate.variant.recomputed.values()).items():
        phrases.append(f"{count} of {len(bench.block_names)} blocks recomputed{_RECOMPUTED[mode]}")
    return ", ".join(phrases)


def solved_recipe(bench: Workbench, candidate: Candidate, computes: list[Compute]) -> Recipe:
    """The recipe with what it left open filled in."""
    recipe, names = bench.options.recipe, list(bench.options.axes)
    assert recipe is not None
    share = len(candidate.variant.recomputed) / max(1, len(bench.block_names))
    solved = {
        "zero": max(
            (_zero_stage(candidate.fitted.program, axis) for axis, name in enumerate(names) if name != "tp"), default=0
        ),
        "sequence_parallel": names[-1] == "tp"
        and any(role_of(one, one.strategy[-1]) == "sequence" for one in computes),
        "recompute": {0: "none", 1: "full"}.get(share, share),  # type: ignore[call-overload]
    }
    return replace(recipe, **{name: value for name, value in solved.items() if getattr(recipe, name) is None})


def _zero_stage(program: Program, axis: int) -> int:
    """By how most of the weights are held. Without micro-batches, stages 1 and 2 are the same program."""
    sharded = whole = 0
    for operation, end in program.ends.items():
        if operation.is_parameter and end.sharding[axis] is None:
            whole += program.registers[end.register].bytes
        elif operation.is_parameter:
            sharded += program.registers[end.register].bytes * program.mesh[axis]
    if sharded <= whole:
        return 0
    return 3 if 2 * _gathered(program.backward, axis) > _gathered(program.forward, axis) else 2


def _gathered(instructions: list[Instruction], axis: int) -> int:
    exchanges = (one.exchange for one in instructions if isinstance(one, Start))
    return sum(e.bytes for e in exchanges if e.purpose == "weights" and e.kind == "all_gather" and axis in e.axes)
