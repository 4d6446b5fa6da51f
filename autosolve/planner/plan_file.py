"""A plan as versioned JSON. docs/formats.md describes it."""

import json
import math
import os
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from autosolve.capture import Precision
from autosolve.errors import InputError
from autosolve.planner.identity import Identity, decode, dtype_name, dtype_named
from autosolve.program.blueprint import Blueprint
from autosolve.report.facts import Collective, Details, Operator, Stage
from autosolve.report.summary import as_json
from autosolve.space.pins import parse_pins, pin_text, to_placements
from autosolve.space.recipes import Recipe
from autosolve.space.recomputation import MODES
from costmodels import Cluster
from costmodels.files import read_text

FORMAT = "autosolve plan"
VERSION = 1
MAX_BYTES = 256 * 2**20
_NUMBER = int | float


def to_text(plan: Any) -> str:
    blueprint: Blueprint = plan._blueprint
    keys = defaultdict(list)
    for key, choice in blueprint.hints.items():
        keys[choice].append(key)
    dtypes = {
        name: dtype and dtype_name(dtype) for name, dtype in vars(blueprint.precision).items() if name != "cast_inputs"
    }
    document = {
        "format": FORMAT,
        "version": VERSION,
        **as_json(plan),
        "details": vars(plan._details),
        "model": asdict(plan._identity),
        "program": {
            "cluster": blueprint.cluster.to_dict(),
            "copy_efficiency": blueprint.copy_efficiency,
            "precision": dtypes | {"cast_inputs": blueprint.precision.cast_inputs},
            "share": blueprint.share,
            "room": blueprint.room,
            "module_pins": {name: pin_text(pin) for name, pin in blueprint.module_pins.items()},
            "output_pins": {name: pin_text(pin) for name, pin in blueprint.output_pins.items()},
            "recomputed": blueprint.recomputed,
            "choices": keys,
        },
    }
    # One line for each key keeps the headline figures readable and the long lists short.
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items()) + "\n}\n"


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    return from_text(read_text(path, MAX_BYTES), os.fspath(path))


def from_text(text: str, origin: str) -> dict[str, Any]:
    """The fields of a `Plan`."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not a whole JSON file ({error}). Save the plan again.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{origin} is not a plan. Make one with Plan.save or `autosolve plan -o`.")
    if document.get("version") != VERSION:
        raise InputError(
            f"{origin} is a plan of version {document.get('version')!r}, and this autosolve reads version {VERSION}. "
            "Upgrade autosolve, or plan again."
        )
    try:
        return _fields(document)
    except (KeyError, TypeError, ValueError, AttributeError, IndexError, RuntimeError, OverflowError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"The plan in {origin} is damaged: {cause}. Plan again.") from None


def _of(kind: Any, value: Any) -> Any:
    is_number = isinstance(value, int | float)
    if not isinstance(value, kind) or (is_number and (isinstance(value, bool) or not 0 <= value < math.inf)):
        raise ValueError(f"{value!r:.60} is of the wrong type or out of range")
    return value


def _mapping(kind: Any, values: Any) -> dict[str, Any]:
    return {name: _of(kind, value) for name, value in values.items()}


def _operator(record: dict[str, Any]) -> Operator:
    shapes = tuple(map(tuple, record["shapes"]))
    return Operator(_of(str, record["name"]), _of(str, record["module"]), shapes, _of(_NUMBER, record["seconds"]))


def _fields(document: dict[str, Any]) -> dict[str, Any]:
    mesh, program, details = _mapping(int, document["mesh"]), document["program"], document["details"]
    shardings: dict[str, Any] = parse_pins(document["placements"], len(mesh))
    shapes = {name: tuple(_of(int, size) for size in shape) for name, shape in details["parameters"].items()}
    for name, sharding in shardings.items():
        rank = len(shapes[name]) if name in shapes else math.inf
        if not all(dim is None or (isinstance(dim, int) and 0 <= dim < rank) for dim in sharding):
            raise ValueError(f'"{name}" cannot be placed as {pin_text(sharding)}')
    cluster = Cluster.from_dict(program["cluster"])
    if math.prod(mesh.values()) != cluster.size or not mesh:
        raise ValueError(f"its mesh {mesh} is not for its cluster of {cluster.size} devices")
    if unknown := set(program["recomputed"].values()).difference(MODES):
        raise ValueError(f"{unknown.pop()!r} is no way to recompute")
    identity = Identity(**document["model"])
    decode(identity.example, {})
    for names in (identity.classes, identity.parameters, identity.functions):
        _mapping(str, names)
    precision = program["precision"]
    dtypes = (precision[name] and dtype_named(precision[name]) for name in ("compute", "reduce", "output"))
    return {
        "mesh": mesh,
        "placements": {name: to_placements(sharding) for name, sharding in shardings.items()},
        **{name: _of(_NUMBER, document[name]) for name in ("step_time", "peak_memory", "flops", "cost", "bound")},
        "operators": list(map(_operator, document["operators"])),
        "fallbacks": list(map(_operator, document["fallbacks"])),
        "collectives": [
            Collective(_of(str, c["kind"]), _of(str, c["axis"]), _of(int, c["bytes"]), _of(_NUMBER, c["seconds"]))
            for c in document["collectives"]
        ],
        "stages": [
            Stage(tuple(s["modules"]), tuple(s["ranks"]), s["mesh"], tuple(s["samples"])) for s in document["stages"]
        ],
        "timings": _mapping(_NUMBER, document["timings"]),
        "_details": Details(
            _of(str, details["model"]),
            _of(str, details["hardware"]),
            _of(_NUMBER, details["peak_flops"]),
            _of(_NUMBER, details["memory_limit"]),
            _mapping(_NUMBER, details["seconds"]),
            _mapping(_NUMBER, details["bytes"]),
            shapes,
            _of(str, details["amounts_to"]),
            tuple(_of(str, note) for note in details["notes"]),
            _mapping(_NUMBER, details["solver"]),
        ),
        "recipe": document["recipe"] and Recipe(**document["recipe"]),
        "_identity": identity,
        "_blueprint": Blueprint(
            cluster,
            dict(mesh),
            _of(_NUMBER | None, program["copy_efficiency"]),
            Precision(*dtypes, bool(precision["cast_inputs"])),  # type: ignore[call-arg,arg-type]
            _of(_NUMBER, program["share"]),
            _of(int | None, program["room"]),
            {name: shardings[name] for name in identity.parameters},
            parse_pins(program["module_pins"], len(mesh)),
            parse_pins(program["output_pins"], len(mesh)),
            {_of(str, key): choice for choice, keys in program["choices"].items() for key in _of(list, keys)},
            program["recomputed"],
        ),
    }
