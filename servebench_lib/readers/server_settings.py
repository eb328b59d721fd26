"""The settings that an SGLang server logs as it starts, without secrets and without noise."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_SECRET = r"key|secret|passw|credential|auth|cert|header|cookie|signature|(?<!per_)token(?![a-z_])|(^|[_.])env"
_NOISE = r"(^|[_.])(seeds?|ports?|hosts?|hostname|addr|address|ip|urls?|uri|endpoints?|ipc|pid|id|dir|folder)($|[_.])"
_LEFT_OUT = re.compile(f"{_SECRET}|{_NOISE}|node_rank", re.IGNORECASE)
_PLAIN_TEXT = re.compile(r"[\w./,+\- ]{0,200}")  # so not an address, nor a command with a key in it
_RANDOM_TEXT = re.compile(r"[A-Za-z0-9]{24}|^(sk|hf|ghp)[-_]\w{8}")
_OBJECT = re.compile(r"(?<=[=\[ ])<([\w.]+)[^<>]*>(?=[,)\]}])")  # as Python prints an enum or an object


def parse_settings(text: str) -> dict[str, Any]:
    """From `ServerArgs(...)` or a dict. Nested settings get dotted names. Raises ValueError if it is neither."""
    try:
        settings = _value(ast.parse(_OBJECT.sub(r"\1", text.strip()), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        settings = None
    if not isinstance(settings, dict):
        raise ValueError("not a list of settings")
    return dict(_shown("", settings))


def _value(node: ast.expr) -> Any:
    if isinstance(node, ast.Call):
        return {str(keyword.arg): _value(keyword.value) for keyword in node.keywords}
    if isinstance(node, ast.Dict):
        return {str(key and _value(key)): _value(value) for key, value in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return [_value(item) for item in node.elts]
    with suppress(ValueError, TypeError):
        if isinstance(value := ast.literal_eval(node), str | int | float | None):
            return value
    return ast.unparse(node)


def _shown(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if _LEFT_OUT.search(name):
        return
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _shown(f"{name}.{key}".lstrip("."), inner)
    elif _is_plain(value):
        yield name, value


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return bool(_PLAIN_TEXT.fullmatch(value)) and " -" not in value and not _RANDOM_TEXT.search(value)
    return not isinstance(value, dict)
