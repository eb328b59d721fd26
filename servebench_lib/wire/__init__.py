"""What a routing-replay payload costs on the wire, and what to send instead."""

from .codecs import Codec, default_codecs
from .costs import compression_break_even_gbps, rates, summarise, trajectory
from .frame import FrameError, pack, unpack
from .payload import Sample, build_sample, field_sizes, to_body
from .plots import plot_codecs, plot_cost_curve, plot_http, plot_trajectory
from .realpath import time_http
from .timing import remembered, time_codecs, time_paths
from .wording import findings

__all__ = [
    "Codec",
    "FrameError",
    "Sample",
    "build_sample",
    "compression_break_even_gbps",
    "default_codecs",
    "field_sizes",
    "findings",
    "pack",
    "plot_codecs",
    "plot_cost_curve",
    "plot_http",
    "plot_trajectory",
    "rates",
    "remembered",
    "summarise",
    "time_codecs",
    "time_http",
    "time_paths",
    "to_body",
    "trajectory",
    "unpack",
]
