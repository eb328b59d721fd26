"""Requests played through stages. The generator and the what-if both run on this."""

from collections.abc import Callable, Sequence

import numpy as np

from ..core.stats import Array
from .clock import Enter, World
from .stage import Stage


def play(world: World, route: Sequence[Stage | Array | str], arrivals: Array, decode_s: Array) -> dict[str, Array]:
    """When each request passed each stamp.

    The `route` holds stages, delays in seconds a request, and the names of stamps. It ends in the
    stamp "first"; `decode_s` later a request is "done" and gives its memory back.
    """
    stamps: dict[str, Array] = {}

    def stamping(name: str, onward: Enter) -> Enter:
        times = stamps[name] = np.full(len(arrivals), np.nan)
        world.listeners[name].append(_recorder(world, times))
        return world.announcing(name, onward)

    enter: Enter = _leave
    for step in reversed([*route, "first", decode_s, "done"]):
        if isinstance(step, Stage):
            enter = step.play(world, enter)
        else:
            enter = stamping(step, enter) if isinstance(step, str) else world.delayed(step, enter)
    order = arrivals.argsort(kind="stable").tolist()

    def arrive(place: int) -> None:
        """Arrivals are scheduled one at a time, which keeps the event queue short."""
        if place + 1 < len(order):
            world.at(float(arrivals[order[place + 1]]), arrive, place + 1)
        enter(order[place])

    if order:
        world.at(float(arrivals[order[0]]), arrive, 0)
    world.run()
    return stamps


def _recorder(world: World, times: Array) -> Callable[[int], None]:
    def record(index: int) -> None:
        times[index] = world.now

    return record


def _leave(index: int) -> None:
    """The end of the route."""
