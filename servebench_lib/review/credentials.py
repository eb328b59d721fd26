"""A review records its parameters, but not an endpoint's URL that may hold a password or a key."""

import re
from collections.abc import Mapping
from typing import Any

from nbformat import NotebookNode

from ..parameters import TAGS, defaults
from .chapters import has_tag

_HIDDEN = "hidden, since it has user info or a query"


def hidden_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {**parameters, "url": _HIDDEN} if _is_secret(parameters) else dict(parameters)


def hide_in_notebook(notebook: NotebookNode) -> None:
    """Hide the URL where an executed notebook has it: in its metadata and in the cells that set its parameters."""
    record = notebook.metadata.papermill
    if not (_is_secret(record.parameters) or _is_secret(defaults(notebook))):
        return
    record.parameters = hidden_parameters(record.parameters)
    record.default_parameters = {}
    for cell in notebook.cells:
        if any(has_tag(cell, tag) for tag in (*TAGS, "injected-parameters")):
            cell.source = re.sub(r"(?m)^url\s*=.*$", f'url = "{_HIDDEN}"', cell.source)


def _is_secret(parameters: Mapping[str, Any]) -> bool:
    return any(mark in str(parameters.get("url")) for mark in "@?#")
