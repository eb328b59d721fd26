"""The parts of TTFT and the causes of KV time. Each is declared here once, with all the words for it."""

from typing import NamedTuple


class Part(NamedTuple):
    """A part of the budget."""

    name: str
    resource: str = ""  # what it waits for
    to_measure: str = ""  # what to log, for it to be measured and not inferred


class Cause(NamedTuple):
    """What a diagnosis can name."""

    part: str  # whose time it takes
    name: str
    headline: str
    experiment: str = ""  # that would confirm it


PARTS = {
    "queue": Part("time outside the engine", "the front end"),
    "prefill_wait": Part("queueing for prefill", "prefill", "when prefill starts"),
    "prefill": Part("prefill", "", "when prefill starts"),
    "slot_wait": Part("queueing for a sequence slot", "the sequence limit", "when each request is first scheduled"),
    "memory_wait": Part("queueing for KV cache", "the KV cache", "when each request gets its KV blocks"),
    "link_wait": Part("queueing for the KV link", "the KV link", "when each KV transfer starts and ends"),
    "copy": Part("KV transfer", "", "when each KV transfer starts and ends"),
    "worker_wait": Part("waiting for the decode worker", "the decode worker", "when each KV transfer ends"),
    "unexplained": Part("unexplained"),
}
PART_NAMES = {key: part.name for key, part in PARTS.items()}

# The parts that one resource causes: the wait for it, and its own work.
RESOURCES = {"prefill": ("prefill_wait", "prefill"), "the KV-transfer link": ("link_wait", "copy")}

HIDDEN_MEMORY_WAIT = "Queueing for KV cache ahead of a busy link would count as the link's."
TIME_NAMES = {"ttft": "TTFT", "kv": "KV time"}  # what a budget can cover

TPOT_PARTS = {
    "alone": "base step",
    "batch": "batch size",
    "prefill": "prefill interference",
    "anomaly": "anomaly",
    "preempted": "preemption",
    "unexplained": "unexplained",
}

CAUSES = {
    "size": Cause("copy", "uncontended cost", "KV time follows size", "rerun with fewer KV bytes per token"),
    "shared_link": Cause("link_wait", "shared link", "Transfers share a link", "rerun with one transfer in flight"),
    "serial_link": Cause(
        "link_wait", "link queueing", "Transfers queue for a link", "rerun with a second sender thread or link"
    ),
    "blocks": Cause("copy", "block rounding", "KV time rises in steps", "rerun with another block size"),
    "slow_worker": Cause(
        "copy", "slow worker", "A worker is slower than the others", "move that worker to another host or NIC"
    ),
    "decode_memory": Cause(
        "memory_wait",
        "full KV cache",
        "Transfers wait for KV cache on the decode worker",
        "rerun with a larger KV cache",
    ),
    "decode_slots": Cause(
        "slot_wait",
        "sequence limit",
        "Transfers wait at the decode worker's sequence limit",
        "raise --max-num-seqs (SGLang: --max-running-requests) there",
    ),
    "recompute": Cause(
        "worker_wait",
        "prompt recompute",
        "The decode worker appears to recompute the prompt",
        "look for failed transfers in its log, and log t_copy_start and t_copy_end",
    ),
    "polling": Cause(
        "worker_wait",
        "polling",
        "Finished transfers wait for the decode worker's next poll",
        "shorten the polling interval, and log t_copy_end",
    ),
    "decode_step": Cause(
        "worker_wait", "decode step", "Transfers wait for the current decode step", "rerun with a smaller batch size"
    ),
    "worker_stall": Cause(
        "worker_wait", "busy worker", "Transfers wait for a busy decode worker", "log that worker's step times"
    ),
    "unexplained": Cause("unexplained", "unexplained", "No tested cause explains KV time"),
    "too_few": Cause("unexplained", "too little data", "There is too little data to name a cause"),
}
CAUSE_NAMES = {key: cause.name for key, cause in CAUSES.items()}
