"""Routers: functions from a request and the ranks' reported loads to a rank."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from ..core.errors import InputError

ORACLE = "oracle"


class Request(NamedTuple):
    """What a router may know. The output length is not among it."""

    number: int  # in order of arrival, from 0
    input_length: int
    group: str | None
    prefix_length: int


class Loads(NamedTuple):
    """Running plus waiting, for each rank: the last report, plus the router's dispatches since."""

    requests: list[int]
    tokens: list[int]


Router = Callable[[Request, Loads, Random], int]


def round_robin(request: Request, loads: Loads, rng: Random) -> int:
    return request.number % len(loads.requests)


def random(request: Request, loads: Loads, rng: Random) -> int:
    return rng.randrange(len(loads.requests))


def total_requests(request: Request, loads: Loads, rng: Random) -> int:
    return loads.requests.index(min(loads.requests))


def total_tokens(request: Request, loads: Loads, rng: Random) -> int:
    return min(zip(loads.tokens, loads.requests, range(len(loads.tokens)), strict=True))[2]


def power_of_two(request: Request, loads: Loads, rng: Random) -> int:
    """The one with fewer tokens, of two ranks picked at random."""
    ranks = range(len(loads.tokens))
    return min(rng.sample(ranks, min(2, len(ranks))), key=loads.tokens.__getitem__)


def _sticky() -> Router:
    homes: dict[str, int] = {}

    def sticky(request: Request, loads: Loads, rng: Random) -> int:
        rank = random(request, loads, rng)
        return rank if request.group is None else homes.setdefault(request.group, rank)

    return sticky


_STATELESS = {r.__name__: r for r in (round_robin, random, total_requests, total_tokens, power_of_two)}
ROUTERS = (*_STATELESS, "sticky", ORACLE)


def router_name(router: str | Router) -> str:
    return router if isinstance(router, str) else getattr(router, "__name__", type(router).__name__)


def make_router(router: str | Router) -> Router:
    """The oracle is `total_tokens`, shown each rank's future work in place of its tokens."""
    if callable(router):
        return router
    if router not in ROUTERS:
        raise InputError(f"router={router!r}: expected a function or one of {', '.join(ROUTERS)}")
    return _sticky() if router == "sticky" else _STATELESS.get(router, total_tokens)
