"""The formats, a module for each source. The first that matches a file reads it."""

from ...core.table import FIELDS
from ..format import Format
from . import aiperf, bench, distserve, dynamo, guidellm, llmperf, otlp, sglang, sglang_requests, traces, trtllm

# Records that have our field names, or that the user maps onto them: `breakdown.json` and its like.
_PLAIN = Format(lambda files: True, lambda files: files.records, headings=FIELDS, any_unit=True)

FORMATS = [
    sglang.FORMAT,
    sglang_requests.FORMAT,
    guidellm.FORMAT,
    otlp.FORMAT,
    llmperf.FORMAT,
    bench.FORMAT,
    aiperf.FORMAT,
    distserve.FORMAT,
    dynamo.FORMAT,
    trtllm.FORMAT,
    traces.AZURE,
    traces.MOONCAKE,
    _PLAIN,
]
