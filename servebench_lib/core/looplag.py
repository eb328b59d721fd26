"""How long an event loop is kept from its other work."""

import asyncio


class LoopWatch:
    """A timer that ticks on the running loop until stopped, and notes how late each tick is."""

    def __init__(self, interval_s: float) -> None:
        self.lags_s: list[float] = []
        self._loop, self._interval_s = asyncio.get_running_loop(), interval_s
        self._arm()

    def stop(self) -> list[float]:
        """All the lags, with that of a tick which is overdue right now."""
        self._timer.cancel()
        return [*self.lags_s, max(0.0, self._loop.time() - self._due)]

    def _arm(self) -> None:
        self._due = self._loop.time() + self._interval_s
        self._timer = self._loop.call_at(self._due, self._tick)

    def _tick(self) -> None:
        self.lags_s.append(max(0.0, self._loop.time() - self._due))
        self._arm()
