"""An event loop whose time jumps to the next timer, so waiting costs nothing."""

import asyncio
import selectors


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.now, loop = 0.0, self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                loop.now += timeout or 0
                return []

        super().__init__(Selector())

    def time(self):
        return self.now


def run(coroutine):
    async def and_nothing_left():
        result = await coroutine
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return result

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(and_nothing_left())
