"""Formats the comparison of a plan with the usual hand recipes."""

import textwrap
from dataclasses import asdict
from typing import Any

from autosolve.report.facts import Comparison, Facts, HandRecipe
from autosolve.report.summary import WIDTH, factors_text, likely_factors
from autosolve.report.tables import table
from autosolve.space.recipes import Recipe
from costmodels.units import format_bytes, format_seconds

HEADER = ["Recipe", "Step", "Change", "Memory"]
MAX_NAMED = 4  # of the recipes that were left out


def flags_of(recipe: Recipe) -> str:
    """Returns the flags with which `autosolve plan` plans the recipe."""
    degrees = {name: size for name in ("pp", "dp", "cp", "tp") if (size := getattr(recipe, name) or 1) > 1}
    recompute = format(recipe.recompute, ".3g") if isinstance(recipe.recompute, float) else recipe.recompute
    values = (degrees or {"dp": 1}) | {"ep": recipe.ep, "zero": recipe.zero, "micro-batch": recipe.micro_batch}
    values |= {"interleave": None if recipe.interleave == 1 else recipe.interleave}
    values |= {"sequence-parallel": "" if recipe.sequence_parallel else None, "recompute": recompute}
    values |= {"offload": recipe.offload}
    return " ".join(f"--{name} {value}".rstrip() for name, value in values.items() if value not in (None, "none"))


def comparison_json(plan: Facts, comparison: Comparison) -> dict[str, Any]:
    factors = likely_factors(plan)  # the recipes have the plan's model, cluster and offload
    return {
        "compare": [
            asdict(solved) | {"step_time_range": [factor * solved.step_time for factor in factors]}
            for solved in comparison.fitting
        ],
        "compare_too_large": list(map(asdict, comparison.too_large)),
        "compare_left_out": list(map(asdict, comparison.left_out)),
    }


def comparison_rows(plan: Facts, comparison: Comparison) -> list[list[str]]:
    def row(name: str, compared: Facts | HandRecipe) -> list[str]:
        change = compared.step_time / plan.step_time - 1 if plan.step_time else 0.0
        return [name, format_seconds(compared.step_time), f"{change:+.1%}", format_bytes(compared.peak_memory)]

    return [row("this plan", plan), *(row(flags_of(solved.recipe), solved) for solved in comparison.fitting)]


def comparison_notes(plan: Facts, comparison: Comparison) -> list[str]:
    notes, best = [], next(iter(comparison.fitting), None)
    if best and (factors := factors_text(plan)):
        notes.append(f"A real step is likely to take {factors} times as long.")
    if best and best.step_time < 0.99 * plan.step_time:
        if best.recipe.micro_batch or plan.recipe:
            notes.append("A recipe is faster than this plan. Try its flags, or autosolve search.")
        elif list(best.mesh.values()) != list(plan.mesh.values()):
            notes.append(f"The fastest is on another mesh. Try --mesh {'x'.join(map(str, best.mesh.values()))}.")
    if not (best or comparison.left_out):
        notes.append("None of the usual recipes fits.")
    elif count := len(comparison.too_large):
        notes.append(f"{count} other recipe{'s do' if count > 1 else ' does'} not fit.")
    if left := comparison.left_out:
        named = "; ".join(map(flags_of, left[:MAX_NAMED]))
        if len(left) > MAX_NAMED:
            named += f"; and {len(left) - MAX_NAMED} more"
        notes.append(
            f"Not solved in the {comparison.seconds:.3g} s that the comparison has, a third of the time limit: {named}."
        )
    return notes


def comparison_text(plan: Facts, comparison: Comparison) -> str:
    notes = (textwrap.fill(note, WIDTH, break_on_hyphens=False) for note in comparison_notes(plan, comparison))
    return "\n".join([*table(HEADER, comparison_rows(plan, comparison), (1, 2, 3)), *notes])
