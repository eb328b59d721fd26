"""What a routing-replay payload costs on the wire, and what to send instead. The frame alone loads only numpy."""

from typing import TYPE_CHECKING

from ..core.lazy import exports

if TYPE_CHECKING:
    from .codecs import Codec as Codec, default_codecs as default_codecs
    from .comparison import summarise as summarise
    from .costs import rates as rates, rollout_bill as rollout_bill
    from .frame import FrameError as FrameError, pack as pack, pack_buffer as pack_buffer, unpack as unpack
    from .http import time_http as time_http
    from .measurement import remembered as remembered
    from .payload import Sample as Sample, build_sample as build_sample, field_sizes as field_sizes, to_body as to_body
    from .plots import (
        plot_codecs as plot_codecs,
        plot_cost_curve as plot_cost_curve,
        plot_http as plot_http,
        plot_trajectory as plot_trajectory,
    )
    from .results import findings as findings
    from .timing import time_codecs as time_codecs, time_paths as time_paths
    from .turns import Turns as Turns
else:
    __all__, __getattr__, __dir__ = exports(__name__)
