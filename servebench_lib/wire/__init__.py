"""What a routing-replay payload costs on the wire, and what to send instead.

Each name is imported on first use, so a server that takes only the frame loads only numpy.
"""

from typing import TYPE_CHECKING, Any

from ..core import lazy

if TYPE_CHECKING:
    from .bill import rollout_bill
    from .codecs import Codec, default_codecs
    from .costs import compression_break_even_gbps, rates, summarise, trajectory
    from .frame import FrameError, pack, pack_buffer, unpack
    from .payload import Sample, build_sample, field_sizes, to_body
    from .plots import plot_codecs, plot_cost_curve, plot_http, plot_trajectory
    from .realpath import time_http
    from .timing import remembered, time_codecs, time_paths
    from .turns import Turns
    from .wording import findings

__all__ = [
    "Codec",
    "FrameError",
    "Sample",
    "Turns",
    "build_sample",
    "compression_break_even_gbps",
    "default_codecs",
    "field_sizes",
    "findings",
    "pack",
    "pack_buffer",
    "plot_codecs",
    "plot_cost_curve",
    "plot_http",
    "plot_trajectory",
    "rates",
    "remembered",
    "rollout_bill",
    "summarise",
    "time_codecs",
    "time_http",
    "time_paths",
    "to_body",
    "trajectory",
    "unpack",
]
_HOMES = {
    "bill": ["rollout_bill"],
    "codecs": ["Codec", "default_codecs"],
    "costs": ["compression_break_even_gbps", "rates", "summarise", "trajectory"],
    "frame": ["FrameError", "pack", "pack_buffer", "unpack"],
    "payload": ["Sample", "build_sample", "field_sizes", "to_body"],
    "plots": ["plot_codecs", "plot_cost_curve", "plot_http", "plot_trajectory"],
    "realpath": ["time_http"],
    "timing": ["remembered", "time_codecs", "time_paths"],
    "turns": ["Turns"],
    "wording": ["findings"],
}


def __getattr__(name: str) -> Any:
    return lazy.attribute(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return __all__
