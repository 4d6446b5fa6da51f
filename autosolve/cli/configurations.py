"""Reads a Hugging Face configuration, and changes its fields as `--set` says, those of nested sections too."""

import copy
import json
import warnings
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from autosolve.cli.published import published_config
from autosolve.errors import InputError
from autosolve.models import PRESETS
from costmodels.files import read_text

Fields = dict[str, Any]

# The built-in models' fields work here too, and stand for the first of these that the text model has.
ALIASES = {
    "layers": ("num_hidden_layers",),
    "hidden": ("hidden_size",),
    "heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads",),
    "ffn": ("intermediate_size",),
    "vocab": ("vocab_size",),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "top_k": ("num_experts_per_tok",),
    "expert_ffn": ("moe_intermediate_size",),
    "shared_experts": ("n_shared_experts",),
    "dense_layers": ("first_k_dense_replace",),
}
# Fields outside the text model that repeat its width.
_TEXT_WIDTHS = ("out_hidden_size", "projection_dim")
_LONGEST_OTHER_LIST = 8  # such as that of the tokens that end a text


def read_fields(name: str) -> Fields:
    """Returns what the config.json of a file, a folder or a name on the hub holds."""
    path = Path(name).expanduser()
    if not path.exists() and (name.endswith(".json") or name.startswith((".", "/", "~"))):
        raise InputError(f"{name} does not exist.")
    transformers = None if path.exists() else _transformers(name)
    try:
        if transformers:
            fields = published_config(name) or transformers.PreTrainedConfig.get_config_dict(name)[0]
        else:
            text = read_text(path / "config.json" if path.is_dir() else path, 16 * 2**20)
            fields = json.loads(text, object_hook=_special_float)
        if not isinstance(fields, dict):
            raise InputError("it is not a JSON object")
    except Exception as error:
        raise _unreadable(name, error) from error
    if fields.pop("quantization_config", None):
        warnings.warn(f"{name} is planned with weights that are not quantized, as training needs them.", stacklevel=2)
    return fields


def _special_float(fields: Fields) -> Any:
    """JSON has no infinity, so transformers writes one as `{"__float__": "Infinity"}`."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


def _transformers(name: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError(
            f"{name!r} is no built-in model ({', '.join(PRESETS)}), and Hugging Face models need transformers. "
            "Install autosolve's hf extra."
        ) from None
    return transformers


def _unreadable(name: str, error: Exception) -> InputError:
    built_in = "" if Path(name).expanduser().exists() else f" Built-in models: {', '.join(PRESETS)}."
    cause = " ".join(str(error).split()).rstrip(".")
    if isinstance(error, json.JSONDecodeError):
        cause = f"it is not valid JSON ({cause})"
    return InputError(f"No Hugging Face configuration can be read from {name!r}: {cause}.{built_in}")


def no_such_field(name: str, field: str, known: list[str]) -> InputError:
    return InputError(f"{name} has no field {field!r}. Try {', '.join(get_close_matches(field, known) or known)}.")


def configuration(name: str, fields: Fields, changes: Fields) -> Any:
    """Returns transformers' configuration. It is built anew after the changes, so that derived fields follow."""
    kinds = _transformers(name).CONFIG_MAPPING
    try:
        if fields.get("model_type") not in kinds:
            raise InputError(
                f"its model_type, {fields.get('model_type')!r}, is not one that transformers has. A repository's own "
                "code is never run; build such a model in file.py:function"
            )
        config = _built(kinds[fields["model_type"]], fields)
    except Exception as error:
        raise _unreadable(name, error) from error
    if not changes:
        return config
    fields = copy.deepcopy(fields)
    places = [(*place, value) for field, value in changes.items() for place in _places(name, config, field)]
    try:
        # Layers come first, so that a list for each layer can also be given.
        for path, field, value in sorted(places, key=lambda place: not _counts_layers(config, *place[:2])):
            _change(config, fields, path, field, value)
        return _built(type(config), fields)
    except Exception as error:
        raise InputError(f"--set makes the configuration of {name} invalid: {' '.join(str(error).split())}") from error


def _built(kind: Any, fields: Fields) -> Any:
    return kind.from_dict(copy.deepcopy(fields))


def _sections(config: Any, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """Returns a configuration and those within it, by their paths."""
    sections = {path: config}
    for key in config.sub_configs:
        if hasattr(inner := getattr(config, key, None), "sub_configs"):
            sections |= _sections(inner, (*path, key))
    return sections


def _places(name: str, config: Any, field: str) -> list[tuple[tuple[str, ...], str]]:
    """Returns each section and field that a name in `--set` stands for.

    A plain name is also the text model's, and that of an encoder which has a section beside its decoder's.
    """
    sections, text, (*given, last) = _sections(config), config.get_text_config(), field.split(".")
    paths = [path for path, section in sections.items() if not path or section is text]
    if given:
        paths = [tuple(given)]
    elif ("decoder",) in paths:
        paths.append(("encoder", "text_config") if ("encoder", "text_config") in sections else ("encoder",))
    places = []
    for path in filter(sections.__contains__, paths):
        section = sections[path]
        if key := next((key for key in (*ALIASES.get(last, ()), last) if hasattr(section, key)), None):
            places.append((path, section.attribute_map.get(key, key)))
    if not places:
        known = [".".join((*path, key)) for path, section in sections.items() for key in section.to_dict()]
        raise no_such_field(name, field, list(dict.fromkeys([*text.to_dict(), *known])))
    if last in ("hidden", "hidden_size") and text is not config and not given:
        widths = ((path, key) for path in sections for key in _TEXT_WIDTHS)
        places += [(path, key) for path, key in widths if getattr(sections[path], key, None) == text.hidden_size]
    return places


def _counts_layers(config: Any, path: tuple[str, ...], field: str) -> bool:
    return bool(field == _sections(config)[path].attribute_map.get("num_hidden_layers", "num_hidden_layers"))


def _change(config: Any, fields: Fields, path: tuple[str, ...], field: str, value: Any) -> None:
    section, own = config, fields
    for key in path:
        section = getattr(section, key)
        if not isinstance(own.get(key), dict):  # the file leaves the section to its defaults, or has it flat
            own[key] = section.to_dict()
        own = own[key]
    if _counts_layers(config, path, field) and isinstance(value, int):
        _fit_lists(section, own, value)
    for alias in (alias for alias, key in section.attribute_map.items() if key == field):
        own.pop(alias, None)
    own[field] = value


def _fit_lists(section: Any, fields: Fields, layers: int) -> None:
    """Makes the lists with an entry for each layer fit another number of layers: by their rule, or by repeating."""

    def repeated(entries: list[Any]) -> list[Any]:
        return [entries[index % len(entries)] for index in range(layers)]

    if "attention_types" in fields:  # GPT-Neo's come in runs
        fields["attention_types"] = [[repeated(section.attention_layers), 1]]
        fields.pop("attention_layers", None)
    for key in [key for key, entries in fields.items() if _may_be_by_layer(key, entries, section.num_hidden_layers)]:
        without = {other: value for other, value in fields.items() if other != key}
        if _has_by_default(type(section), without, key, getattr(section, key, None)):
            del fields[key]
        elif isinstance(fields[key], dict):
            fields[key] = {index: entry for index, entry in fields[key].items() if int(index) < layers}
        elif len(fields[key]) == section.num_hidden_layers:
            fields[key] = repeated(fields[key])


def _may_be_by_layer(key: str, entries: Any, layers: int) -> bool:
    """A list that its name does not give away counts only if it is too long to have the layers' number by chance."""
    if isinstance(entries, dict):
        return "layer" in key and all(str(index).isdecimal() for index in entries)
    return isinstance(entries, list) and ("layer" in key or len(entries) == layers > _LONGEST_OTHER_LIST)


def _has_by_default(kind: Any, fields: Fields, key: str, value: Any) -> bool:
    try:
        return bool(getattr(_built(kind, fields), key) == value)
    except Exception:  # the field is needed
        return False
