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
    "queue": Part("time outside the engine"),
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
    "preempted": "preemption",
    "unexplained": "unexplained",
}

CAUSES = {
    "size": Cause(
        "copy",
        "the uncontended cost",
        "KV time follows size",
        "send fewer bytes a token and see the transfer shrink in proportion",
    ),
    "shared_link": Cause("link_wait", "a shared link", "Transfers share a link", "rerun with one transfer in flight"),
    "serial_link": Cause(
        "link_wait",
        "a queue for the link",
        "Transfers queue for a link",
        "rerun with one transfer in flight, then with a second sender thread",
    ),
    "blocks": Cause("copy", "blocks", "KV time rises in steps", "change the block size and see the steps move"),
    "slow_worker": Cause(
        "copy", "a slow worker", "One worker is slower than the others", "move that worker to another host or NIC"
    ),
    "decode_memory": Cause(
        "memory_wait",
        "decode memory",
        "Transfers wait for decode memory",
        "rerun with more decode memory, and log when each request gets its blocks",
    ),
    "decode_slots": Cause(
        "slot_wait",
        "the sequence cap",
        "Transfers wait for a sequence slot on their decode worker",
        "rerun with a higher sequence cap on the decode workers",
    ),
    "recompute": Cause(
        "worker_wait",
        "computing the prompt again",
        "KV time looks like computing the prompt again, not like a transfer",
        "look for failed transfers in the decode worker's log, and log t_copy_start and t_copy_end",
    ),
    "polling": Cause(
        "worker_wait",
        "polling",
        "Finished transfers wait for the decode worker's next poll",
        "shorten the polling interval or the scheduler's pass, and log t_copy_end",
    ),
    "decode_step": Cause(
        "worker_wait",
        "the decode step",
        "Transfers wait for the decode step in progress",
        "rerun with a smaller decode batch and see the wait shrink with the step",
    ),
    "worker_stall": Cause(
        "worker_wait", "a busy worker", "Transfers wait for a busy decode worker", "log the decode worker's step times"
    ),
    "unexplained": Cause("unexplained", "unexplained", "No tested cause explains KV time"),
    "too_few": Cause("unexplained", "too little data to tell", "Too little data to name a cause"),
}
CAUSE_NAMES = {key: cause.name for key, cause in CAUSES.items()}
