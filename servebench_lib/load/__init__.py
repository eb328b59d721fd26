"""The latency and throughput that an async call really has."""

from typing import TYPE_CHECKING

from ..core.lazy import exports

if TYPE_CHECKING:
    from .analysis import goodput as goodput, percentiles as percentiles, throughput as throughput
    from .calls import Usage as Usage, WrongAnswerError as WrongAnswerError
    from .chat import openai_chat as openai_chat
    from .demo import demo_server as demo_server
    from .helpers import (
        benchmark_latency_ms as benchmark_latency_ms,
        benchmark_throughput_tps as benchmark_throughput_tps,
        measure_latency_ms as measure_latency_ms,
        measure_throughput_tps as measure_throughput_tps,
    )
    from .interrupts import interrupted_result as interrupted_result
    from .measurement import measure as measure
    from .plots import plot_calls as plot_calls, plot_latency as plot_latency, plot_sweep as plot_sweep
    from .results import findings as findings
    from .slo import slo_table as slo_table
    from .sweep_results import sweep_findings as sweep_findings
    from .sweeps import sweep as sweep
else:
    __all__, __getattr__, __dir__ = exports(__name__)
