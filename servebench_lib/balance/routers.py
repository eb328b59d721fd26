"""Routers, which are functions from a request and the ranks' reported loads to a rank."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

from ..core.errors import InputError

ORACLE = "oracle"


class Request(NamedTuple):
    """What a router may know of a request. That does not include its output length."""

    number: int  # in order of arrival, from 0
    input_length: int
    group: str | None
    prefix_length: int


class Loads(NamedTuple):
    """Each rank's running and queued load: its last report, plus the router's dispatches since."""

    requests: list[int]
    tokens: list[int]


Router = Callable[[Request, Loads, Random], int]


def _fewest_tokens(request: Request, loads: Loads, rng: Random) -> int:
    """Return the rank with the fewest tokens. A tie goes to the one with the fewest requests."""
    return min(zip(loads.tokens, loads.requests, range(len(loads.tokens)), strict=True))[2]


def _power_of_two(request: Request, loads: Loads, rng: Random) -> int:
    """Return the one with fewer tokens, of two ranks picked at random."""
    ranks = len(loads.tokens)
    return min(rng.sample(range(ranks), min(2, ranks)), key=loads.tokens.__getitem__)


def _sticky(homes: dict[str, int], request: Request, loads: Loads, rng: Random) -> int:
    """Return the rank of the request's group, which is picked at random and kept in `homes`."""
    rank = rng.randrange(len(loads.requests))
    return rank if request.group is None else homes.setdefault(request.group, rank)


def _built_in_routers() -> dict[str, Router]:
    return {
        "round_robin": lambda request, loads, rng: request.number % len(loads.requests),
        "random": lambda request, loads, rng: rng.randrange(len(loads.requests)),
        "total_requests": lambda request, loads, rng: loads.requests.index(min(loads.requests)),
        "total_tokens": _fewest_tokens,
        "power_of_two": _power_of_two,
        "sticky": partial(_sticky, {}),
        ORACLE: _fewest_tokens,  # it is shown each rank's future work in place of its tokens
    }


ROUTERS = tuple(_built_in_routers())


def make_router(router: str | Router) -> Router:
    """Return the router as a function, with no state from an earlier run."""
    if callable(router):
        return router
    if router not in ROUTERS:
        raise InputError(f"router={router!r}: expected a function or one of {', '.join(ROUTERS)}")
    return _built_in_routers()[router]


def router_name(router: str | Router) -> str:
    """Return the name under which a router appears in tables."""
    return router if isinstance(router, str) else getattr(router, "__name__", type(router).__name__)
