"""The latency and throughput that an async call really has."""

from .analysis import goodput, percentiles, throughput
from .calls import Usage, WrongAnswerError
from .chat import openai_chat
from .demo import demo_server
from .helpers import benchmark_latency_ms, benchmark_throughput_tps, measure_latency_ms, measure_throughput_tps
from .interrupts import interrupted_result
from .measurement import measure
from .plots import plot_calls, plot_latency, plot_sweep
from .sweeps import highest_rate, slo_table, sweep
from .wording import findings, sweep_findings

__all__ = [
    "Usage",
    "WrongAnswerError",
    "benchmark_latency_ms",
    "benchmark_throughput_tps",
    "demo_server",
    "findings",
    "goodput",
    "highest_rate",
    "interrupted_result",
    "measure",
    "measure_latency_ms",
    "measure_throughput_tps",
    "openai_chat",
    "percentiles",
    "plot_calls",
    "plot_latency",
    "plot_sweep",
    "slo_table",
    "sweep",
    "sweep_findings",
    "throughput",
]
