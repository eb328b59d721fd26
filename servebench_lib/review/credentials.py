"""A review records its parameters, but not an endpoint's URL that may hold a password or a key."""

import re
from collections.abc import Mapping
from typing import Any

from nbformat import NotebookNode

from ..parameters import TAGS, assigned
from .chapters import INJECTED, has_tag

_HIDDEN = "hidden, since it has user info or a query"


def hidden_parameters(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {**parameters, "url": _HIDDEN} if _is_secret(parameters) else dict(parameters)


def hide_in_notebook(notebook: NotebookNode) -> None:
    """Hide the URL in the cells that set an executed notebook's parameters. papermill's record of them goes."""
    notebook.metadata.pop("papermill", None)
    for cell in notebook.cells:
        sets_parameters = any(has_tag(cell, tag) for tag in (*TAGS, INJECTED))
        if sets_parameters and _is_secret(assigned(cell.source)):
            cell.source = re.sub(r"(?m)^url\s*=.*$", f'url = "{_HIDDEN}"', cell.source)


def _is_secret(parameters: Mapping[str, Any]) -> bool:
    return any(mark in str(parameters.get("url")) for mark in "@?#")
