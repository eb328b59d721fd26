"""Requests played through stages. The generator and the what-if both run on this."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ...core.stats import Array
from ..clock import Enter, World


class Playable(Protocol):
    def play(self, world: World, onward: Enter) -> Enter: ...


class Arrivals(Protocol):
    def start(self, world: World, enter: Enter) -> None: ...


Route = Sequence[Playable | Array | str]  # stages, delays in seconds a request, and the names of stamps


def play(world: World, route: Route, arrivals: Arrivals, decode_s: Array, in_place: Route = ()) -> dict[str, Array]:
    """When each request passed each stamp, among them "arrived", "first" and "done".

    An offloaded request takes the `route`, and another the route `in_place`. Both end in the first token;
    `decode_s` later a request is done and gives its memory back.
    """
    stamps: dict[str, list[float]] = {}

    def stamping(name: str, onward: Enter) -> Enter:
        times, announce = stamps.setdefault(name, [np.nan] * len(decode_s)), world.announcing(name, onward)

        def enter(index: int) -> None:
            times[index] = world.now
            announce(index)

        return enter

    def joined(steps: Route, enter: Enter) -> Enter:
        for step in reversed(steps):
            if isinstance(step, str):
                enter = stamping(step, enter)
            elif isinstance(step, np.ndarray):
                enter = world.delayed(step, enter) if step.any() else enter
            else:
                enter = step.play(world, enter)
        return enter

    decode = joined(["first", decode_s, "done"], lambda index: None)
    ways = joined(["in_place", *in_place], decode), joined(route, decode)
    offloaded = world.rows.offloaded.tolist()
    arrivals.start(world, stamping("arrived", lambda index: ways[offloaded[index]](index)))
    world.run()
    return {name: np.array(times) for name, times in stamps.items()}
