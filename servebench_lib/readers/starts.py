"""Which of the starts in the servers' logs served a run, and how many servers those are."""

from collections.abc import Sequence

from .limits import Limits
from .settings import Log, Start


def starts_serving(log: Log, since_s: float) -> list[Start]:
    """Return the log's last start of each role before a run. A damaged one is not replaced by an older one."""
    earlier = sorted((start for start in log.starts if start.at_s <= since_s), key=lambda start: start.at_s)
    if not earlier or not earlier[-1].settings:
        return []
    return list({start.role: start for start in earlier if start.settings}.values())


def limits_by_server(logs: Sequence[Sequence[Start]]) -> list[list[Limits]]:
    """Return, for each unified server, the limits of the starts that may have served the run.

    `logs` has those starts for each log that was written during the run. A server on several nodes counts once.
    """
    unified = [[start for start in starts if start.settings and start.role == "unified"] for starts in logs]
    unified = [starts for starts in unified if starts]
    first_nodes = [starts for starts in unified if not starts[-1].is_further_node]
    return [[start.limits for start in starts] for starts in first_nodes or unified[:1]]


def side_by_side(logs: Sequence[Log]) -> list[list[Start]]:
    """Return each log's starts. Logs that share no moment are taken as one server's, so their starts are joined."""
    if logs and max(log.since for log in logs) > min(log.until for log in logs):
        return [[start for log in logs for start in log.starts]]
    return [log.starts for log in logs]
