"""When requests come: by a timetable, or from clients that each wait for their last answer."""

from typing import Literal, NamedTuple

import numpy as np

from ...core.stats import Array
from .. import queues
from ..clock import Enter, World

ClientsFrom = Literal["given", "file", "arrivals", ""]
_CLEAR_CEILING = 8  # arrivals that an open loop would have sent past the most ever in flight


class Timetable(NamedTuple):
    times: Array

    def start(self, world: World, enter: Enter) -> None:
        """Arrivals are scheduled one at a time, which keeps the event queue short."""
        order, times = self.times.argsort(kind="stable").tolist(), self.times.tolist()

        def arrive(place: int) -> None:
            if place + 1 < len(order):
                world.at(times[order[place + 1]], arrive, place + 1)
            enter(order[place])

        if order:
            world.at(times[order[0]], arrive, 0)


class Clients(NamedTuple):
    """Whichever client is free takes the next request, thinks for that request's `think_s`, and sends it."""

    clients: int
    think_s: Array

    def start(self, world: World, enter: Enter) -> None:
        pending, send = iter(range(len(self.think_s))), world.delayed(self.think_s, enter)

        def take_next(_: int) -> None:
            if (index := next(pending, None)) is not None:
                send(index)

        world.listeners["done"].append(take_next)
        for client in range(min(self.clients, len(self.think_s))):
            world.at(0.0, take_next, client)


def think_times(start: Array, done: Array, clients: int) -> Array:
    """From the end that freed a client to each start, in order. Their mean is the one that Little's law gives."""
    freed = np.r_[np.full(min(clients, len(start)), start[0]), np.sort(done)][: len(start)]
    think_s: Array = np.maximum(start - freed, 0)
    return think_s


def closed_loop_of(start: Array, done: Array, stated: float | None) -> tuple[int, ClientsFrom]:
    """How many clients wait for their answers, or 0, and what shows that. `stated` is a benchmark's own limit."""
    most = round(queues.peak_held(start, done, np.zeros(len(start), int), np.ones(len(start))))
    if stated == most:  # a limit that was never reached held nothing back
        return most, "file"
    return (most, "arrivals") if _looks_closed(start, done, most) else (0, "")


def _looks_closed(start: Array, done: Array, most: int) -> bool:
    """Whether the number in flight keeps meeting a ceiling that Poisson arrivals would have passed.

    Evenly paced arrivals have such a ceiling too, so they count only if they come right after answers.
    """
    from scipy import special

    gaps_s, span_s = np.diff(start), start[-1] - start[0]
    if not span_s > 0:
        return False
    mean = (np.minimum(done, start[-1]) - start).sum() / span_s
    past_ceiling = len(start) * special.pdtrc(most - 1, mean)
    prompt = np.median(think_times(start, done, most)) < 0.1 * gaps_s.mean()
    paced = np.median(np.abs(gaps_s - np.median(gaps_s))) < 0.25 * np.median(gaps_s)
    worker = np.zeros(len(start), int)
    at_ceiling = (queues.in_flight(start, done, worker, start, worker) == most - 1).mean()
    return bool(past_ceiling > _CLEAR_CEILING and at_ceiling > 0.03 and (prompt or not paced))
