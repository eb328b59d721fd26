"""The notebooks' parameters, checked so that a slip gives one line and not a traceback."""

import ast
import json
import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from numbers import Integral, Real
from typing import Any

from .capacity.levers import CHANGES, OBJECTIVES
from .core.bundled import ROOT
from .core.errors import InputError

Check = Callable[[Any], bool]


def _one(*types: Any) -> Check:
    return lambda value: isinstance(value, types)


def _list(check: Check, *, or_one: bool = False) -> Check:
    def is_list(value: Any) -> bool:
        return isinstance(value, Iterable) and not isinstance(value, str | Mapping) and all(map(check, value))

    return lambda value: is_list(value) or (or_one and check(value))


def _keys(*names: str, values: Check = lambda _: True) -> Check:
    return lambda value: isinstance(value, Mapping) and set(value) <= set(names) and all(map(values, value.values()))


_PATH = _one(str, os.PathLike)
_NUMBER = _one(Real)
TAGS = ("more-parameters", "parameters")  # a review, like papermill, sets its values after the second
_THEME = ("colours", "font", "font_size", "size")
_KINDS: list[tuple[str, str, Check]] = [
    ("dump before trace log experts saved export_to", "one path", _PATH),
    ("dumps logs folder other_runs", "a path, or a list of paths", _list(_PATH, or_one=True)),
    ("fields ran_with", 'names and values, such as {"name": "value"}', _one(Mapping)),
    ("where", 'columns and values, such as {"tenant": "a"}', _one(Mapping, str)),
    ("levers", f"values for any of {', '.join(CHANGES)}", _keys(*CHANGES, values=_list(_one(Real, str), or_one=True))),
    ("optimize", f"one of {', '.join(OBJECTIVES)}", lambda value: value in OBJECTIVES),
    ("theme", f"values for any of {', '.join(_THEME)}", _keys(*_THEME)),
    ("offload_class time_unit by url served_model prompt api_key_variable metric", "text", _one(str)),
    ("labels", "a list of names", _list(_one(str, Real))),
    ("routers", "a list of routers", _list(lambda router: isinstance(router, str) or callable(router))),
    ("bin_edges sweep_tokens ranks loads rates client_counts", "a list of numbers", _list(_NUMBER)),
    (
        "run closed_loop baseline_runs tokens path_tokens repeats turns seed seeds ep_size max_tokens clients replicas",
        "a whole number",
        _one(Integral),
    ),
    (
        "skip_first_s utc_offset_h kv_value_bytes kv_bytes_per_token link_gbps split_s link_speed traffic "
        "decode_memory policy_fraction max_total_tokens step_base_s step_per_token_s report_age_s slo_s quantile "
        "duration_s timeout_s min_change slo_ttft_s slo_tpot_s percentile gpus gpu_hour_price",
        "a number",
        _NUMBER,
    ),
    ("quantile", "a number between 0 and 1, such as 0.95", lambda value: 0 < value < 1),
]


def defaults(notebook: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a notebook's parameter cells assign."""
    cells = [cell for cell in notebook["cells"] if set(TAGS) & set(cell["metadata"].get("tags", ()))]
    return assigned("\n".join("".join(cell["source"]) for cell in cells))


def assigned(source: str) -> dict[str, Any]:
    """Return what this code assigns. A value that is no literal is given as its source."""

    def value(node: ast.expr) -> Any:
        try:
            return ast.literal_eval(node)
        except ValueError:
            return ast.unparse(node)

    assignments = [line for line in ast.parse(source).body if isinstance(line, ast.Assign)]
    return {ast.unparse(line.targets[0]): value(line.value) for line in assignments}


def check_parameters(values: MutableMapping[str, Any], notebook: str | None = None) -> None:
    """Refuse a notebook parameter of the wrong kind. Other names are ignored.

    Args:
        values: Parameters by name, or a notebook's `globals()`.
        notebook: A bundled notebook's name. Only its parameters are then checked, and one that is None is set to its
            default.

    Returns:
        Nothing.

    Example:
        >>> import servebench_lib as sb
        >>> sb.check_parameters({"slo_ttft_s": "8"})
        Traceback (most recent call last):
        servebench_lib.core.errors.InputError: slo_ttft_s = '8': expected a number
    """
    if notebook:
        own = defaults(json.loads((ROOT / "notebooks" / f"{notebook}.ipynb").read_bytes()))
        values.update({name: default for name, default in own.items() if values.get(name) is None})
        values = {name: values[name] for name in own}
    for names, expected, check in _KINDS:
        for name in names.split():
            value = values.get(name)
            if value is not None and not check(value):
                raise InputError(f"{name} = {value!r:.80}: expected {expected}")
