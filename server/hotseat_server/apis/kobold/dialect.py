"""Declares the KoboldAI dialect to the server."""

from fastapi import APIRouter

from hotseat_server.apis.common.dialect import Dialect, ErrorShape, Trial
from hotseat_server.apis.kobold.info import API_VERSION, kobold_info_routes
from hotseat_server.apis.kobold.routes import kobold_routes
from hotseat_server.apis.kobold.soft_prompts import SoftPrompts, soft_prompt_routes
from hotseat_server.generation.pipeline import Pipeline
from hotseat_server.hosting.capabilities import Capability
from hotseat_spec.errors import kobold_error
from hotseat_spec.paths import KOBOLD_KEYLESS_PATHS


def _routers(pipeline: Pipeline, needs_key: bool) -> list[APIRouter]:
    soft_prompts = SoftPrompts(pipeline.host)
    return [
        kobold_routes(pipeline, soft_prompts),
        soft_prompt_routes(soft_prompts),
        kobold_info_routes(pipeline.host, pipeline.settings, needs_key),
    ]


KOBOLD = Dialect(
    name="koboldai",
    title="KoboldAI API",
    version=API_VERSION,
    base_path="/api",
    make_routers=_routers,
    errors=ErrorShape(kobold_error, ("/api/", "/props")),
    read_error=lambda body: str(body["detail"]["msg"]),
    trials=(Trial(Capability.COMPLETIONS, "/api/v1/generate", lambda text: [{"prompt": text, "max_length": 1}]),),
    model_paths=("/api/v1/generate", "/api/latest/generate", "/api/extra/generate/stream"),
    keyless_paths=KOBOLD_KEYLESS_PATHS,
    polled_paths=("/api/extra/generate/check",),
)
