"""Run an ASGI app under uvicorn in a process of its own, on a free loopback port."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_START_TIMEOUT_S = 60


@contextmanager
def serve(factory: str) -> Iterator[str]:
    """Yield the URL of the app that `factory` ("module:function") makes, and stop it afterwards."""
    import httpx

    command = [sys.executable, "-P", "-m", __name__, factory]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as server:
        try:
            assert server.stdout is not None
            port = server.stdout.readline().strip()
            if not port.isdigit():
                raise RuntimeError(f"the server for {factory} exited before it had a port")
            url = f"http://127.0.0.1:{port}"
            try:  # the socket is already listening, so this waits until the app answers
                httpx.get(f"{url}/ready", timeout=_START_TIMEOUT_S, trust_env=False)
            except httpx.HTTPError as error:
                raise RuntimeError(f"the server for {factory} did not start: {error}") from error
            yield url
        finally:
            server.kill()


def _main(factory: str) -> None:
    import uvicorn

    def exit_with_parent() -> None:
        sys.stdin.read()
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(2048)
    print(listener.getsockname()[1], flush=True)
    config = uvicorn.Config(factory, factory=True, log_level="critical", timeout_keep_alive=120)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    _main(sys.argv[1])
