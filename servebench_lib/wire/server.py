"""The FastAPI app that `time_http` measures. Every route starts from the sample's arrays."""

import math
from typing import Any
from unittest import mock

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from ..core.models import ModelShape
from ..core.watch import LoopWatch
from ..readers.encoding import Encoding
from .codecs import default_codecs
from .frame import unpack
from .payload import Sample, to_body


class Fields(BaseModel):
    tokens: list[int]
    loss_mask: list[int]
    rollout_log_probs: list[float]
    rollout_routed_experts: str | list[list[list[int]]]


class Body(BaseModel):
    session_id: str
    sample: Fields
    metadata: dict[str, Any]


def make_app() -> FastAPI:
    """Return the app. It serves the sample that was last posted to it."""
    app = FastAPI()
    state = app.state

    @app.post("/sample")
    async def set_sample(request: Request) -> None:
        arrays, settings = unpack(await request.body())
        sent_as = Encoding(**settings["sent_as"])
        state.sample = Sample(**arrays, sent_as=sent_as)  # type: ignore[arg-type]
        state.codecs = {codec.name: codec for codec in default_codecs(ModelShape(**settings["shape"]))}

    @app.post("/watch")
    async def start_watch() -> None:
        state.watch = LoopWatch(0.001)

    @app.delete("/watch")
    async def longest_stall_s() -> float:
        return float(max(state.watch.stop()))

    @app.get("/dict", response_model=None)
    async def as_dict() -> dict[str, Any]:
        return to_body(state.sample)

    @app.get("/model")
    async def as_model() -> Body:
        return Body(**to_body(state.sample))

    @app.get("/codec/{name}")
    async def as_bytes(name: str) -> Response:
        return Response(state.codecs[name].encode(state.sample), media_type="application/octet-stream")

    @app.get("/infinite")
    async def infinite_log_prob() -> Fields:
        return Fields(tokens=[], loss_mask=[], rollout_log_probs=[-math.inf], rollout_routed_experts="")

    @app.get("/behaviour")
    async def behaviour() -> dict[str, Any]:
        """Return what this FastAPI does to a returned model, found by calling the app in process."""
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
            with mock.patch.object(JSONResponse, "render", autospec=True, side_effect=JSONResponse.render) as render:
                reply = await client.get("/infinite")
        sent = reply.text.partition('probs":[')[2].partition("]")[0]
        return {"model_uses_stdlib_json": render.called, "minus_infinity": sent or f"HTTP {reply.status_code}"}

    return app
