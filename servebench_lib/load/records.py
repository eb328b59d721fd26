"""What the tables of this theme store beside their rows."""

from dataclasses import dataclass

from ..core.store import Provenance
from ..core.stored import Stored


@dataclass
class LoadRun(Provenance):
    """How calls were made. A closed loop has `clients`, and an open one `max_in_flight`."""

    key = "load"
    clients: int | None = None
    rate: float | None = None
    max_in_flight: int | None = None
    cpu_share: float = 0.0
    loop_lag_p99_s: float = 0.0
    loop_lag_max_s: float = 0.0
    send_lag_p99_s: float = 0.0
    client_bound: bool = False


@dataclass
class Slo(Stored):
    slo_s: float
    quantile: float
    metric: str
    label: str
