"""How balanced the data-parallel ranks are, and which router would do better."""

from .engine import StepTime
from .experts import expert_balance
from .measured import RankLoads, loads_from_log, loads_from_requests
from .metrics import balancedness, summarise, work_weighted
from .plots import plot_distribution, plot_experts, plot_loads, plot_routers
from .recorders import (
    AttentionComputeBalancednessRecorder,
    AvgBatchSizeRecorder,
    BalancednessRecorder,
    BatchSizeBalancednessRecorder,
    MetricRecorder,
)
from .routers import ROUTERS, Loads, Request
from .simulator import Simulation, simulate
from .studies import Study, study
from .sweeps import paced, router_table, sweep_routers
from .wording import expert_findings, recommend
from .workloads import as_workload, random_requests, shared_prefix_requests

__all__ = [
    "ROUTERS",
    "AttentionComputeBalancednessRecorder",
    "AvgBatchSizeRecorder",
    "BalancednessRecorder",
    "BatchSizeBalancednessRecorder",
    "Loads",
    "MetricRecorder",
    "RankLoads",
    "Request",
    "Simulation",
    "StepTime",
    "Study",
    "as_workload",
    "balancedness",
    "expert_balance",
    "expert_findings",
    "loads_from_log",
    "loads_from_requests",
    "paced",
    "plot_distribution",
    "plot_experts",
    "plot_loads",
    "plot_routers",
    "random_requests",
    "recommend",
    "router_table",
    "shared_prefix_requests",
    "simulate",
    "study",
    "summarise",
    "sweep_routers",
    "work_weighted",
]
