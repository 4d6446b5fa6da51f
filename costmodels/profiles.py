"""Metis's profiles: the measured time and memory of each layer. See docs/pipelines.md."""

import math
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from costmodels import catalogue
from costmodels.errors import InputError
from costmodels.files import read_text
from costmodels.foreign import parse_json
from costmodels.nodes import located, lowered

LIMIT_BYTES = 4 * 2**20
MAX_FILES = 4096
_NAME = re.compile(r"DeviceType\.(.+)_tp([0-9]{1,6})_bs([0-9]{1,6})\.json", re.IGNORECASE)
_LISTS = {
    "parameters": ("model.parameters.parameters_per_layer_bytes", 1),
    "seconds": ("execution_time.layer_compute_total_ms", 1e-3),
    "memory": ("execution_memory.layer_memory_total_mb", 2**20),
    "leaving": ("model.parameters.activation_parameters_bytes", 1),
}


class Profile(NamedTuple):
    """One micro-batch on one GPU. Each list has the embedding, the blocks and the head."""

    path: Path
    parameters: tuple[float, ...]
    seconds: tuple[float, ...]  # forward and backward
    memory: tuple[float, ...]
    leaving: tuple[float, ...]  # empty if not given
    optimizer_seconds: float


class Profiles:
    def __init__(self, profiles: Mapping[tuple[str, int, int], Profile]) -> None:
        self.all = profiles

    def get(self, device: str, tp: int, samples: int) -> Profile | None:
        """`A100` stands for every form of it that has no profile of its own."""
        words = device.upper().split("-")
        names = ("-".join(words[:count]) for count in range(len(words), 0, -1))
        return next((self.all[key] for name in names if (key := (name, tp, samples)) in self.all), None)


def read_profiles(folder: Path) -> Profiles:
    try:
        paths = sorted(path for path in folder.iterdir() if path.name.lower().startswith("devicetype."))
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    paths = [path for path in paths if path.suffix.lower() == ".json"]
    if not 0 < len(paths) <= MAX_FILES:
        raise InputError(
            f"{folder} has {len(paths):,} profiles, and must have 1 to {MAX_FILES:,}, named like "
            "DeviceType.A100_tp1_bs2.json."
        )
    found: dict[tuple[str, int, int], Profile] = {}
    for path in paths:
        text = read_text(path, LIMIT_BYTES)
        with located(path):
            if not (match := _NAME.fullmatch(path.name)) or not (int(match[2]) and int(match[3])):
                raise InputError("Name a profile like DeviceType.A100_tp1_bs2.json, with numbers from 1 up.")
            if (key := (_device(match[1]), int(match[2]), int(match[3]))) in found:
                raise InputError(f"{found[key].path.name} is for the same device, tp and batch. Keep one.")
            profile = found[key] = _profile(path, parse_json(text))
            if len(profile.seconds) != len((first := next(iter(found.values()))).seconds):
                raise InputError(
                    f"It has {len(profile.seconds)} layers, and {first.path.name} has {len(first.seconds)}. Keep the "
                    "profiles of one model in a folder."
                )
    return Profiles(found)


def _device(name: str) -> str:
    """A name with a form, such as `A100_40GB`, as the catalogue spells it."""
    name = name.upper().replace("_", "-")
    try:
        return catalogue.full_name(name).upper() if "-" in name else name
    except InputError:
        return name


def _profile(path: Path, document: dict[str, Any]) -> Profile:
    lists: dict[str, tuple[float, ...]] = {}
    for name, (key, unit) in _LISTS.items():
        with located(key):
            values = _at(document, key)
            if values is None and name == "leaving":
                lists[name] = ()
                continue
            if not isinstance(values, list) or len(values) < 3:
                raise InputError(f"Expected a list of the embedding, the blocks and the head, not {_short(values)}.")
            if len(values) != len(lists.get("parameters", values)):
                raise InputError(
                    f"{len(values)} entries, but {_LISTS['parameters'][0]} has {len(lists['parameters'])}."
                )
            lists[name] = tuple(_amount(value) * unit for value in values)
            if name != "leaving" and not any(lists[name]):
                raise InputError("Every entry is 0. Profile again.")
    with located(key := "execution_time.optimizer_time_ms"):
        return Profile(path, **lists, optimizer_seconds=_amount(_at(document, key)) * 1e-3)


def _at(document: Any, key: str) -> Any:
    for part in key.split("."):
        document = lowered(document).get(part) if document is not None else None
    return document


def _amount(value: Any) -> float:
    try:
        amount = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        amount = math.nan
    if not 0 <= amount < 1e18:
        raise InputError(f"Expected a number from 0 up, not {_short(value)}.")
    return amount


def _short(value: Any) -> str:
    return "nothing" if value is None else reprlib.repr(value)
