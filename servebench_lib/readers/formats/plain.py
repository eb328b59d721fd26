"""Records that have our field names, or that the user maps onto them: `breakdown.json` and its like."""

from ...core.table import FIELDS
from ..format import Format

FORMAT = Format(lambda files: True, lambda files: files.records, headings=FIELDS)
