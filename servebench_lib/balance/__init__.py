"""How balanced the data-parallel ranks are, and which router would do better."""

from typing import TYPE_CHECKING

from ..core.lazy import exports

if TYPE_CHECKING:
    from .experts import expert_balance as expert_balance
    from .measured import loads_from_log as loads_from_log, loads_from_requests as loads_from_requests
    from .metrics import balancedness as balancedness, summarise as summarise, work_weighted as work_weighted
    from .plots import (
        plot_distribution as plot_distribution,
        plot_experts as plot_experts,
        plot_loads as plot_loads,
        plot_routers as plot_routers,
    )
    from .recommendation import recommend as recommend
    from .recorders import (
        AttentionComputeBalancednessRecorder as AttentionComputeBalancednessRecorder,
        AvgBatchSizeRecorder as AvgBatchSizeRecorder,
        BalancednessRecorder as BalancednessRecorder,
        BatchSizeBalancednessRecorder as BatchSizeBalancednessRecorder,
        MetricRecorder as MetricRecorder,
    )
    from .routers import ROUTERS as ROUTERS
    from .simulator import simulate as simulate
    from .step_time import StepTime as StepTime
    from .studies import study as study
    from .sweep import sweep_routers as sweep_routers
    from .workloads import (
        as_workload as as_workload,
        random_requests as random_requests,
        shared_prefix_requests as shared_prefix_requests,
    )
else:
    __all__, __getattr__, __dir__ = exports(__name__)
