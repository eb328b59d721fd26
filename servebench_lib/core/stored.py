"""The one way to what a table stores beside its rows."""

from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Self

import pandas as pd


@dataclass
class Stored:
    """A typed record in a table's `attrs`, which pandas carries along and `save_table` writes to disk.

    Saved tables hold these fields by name, so a field may be added, with a default, but never renamed.
    """

    key: ClassVar[str | None] = None  # the entry of `attrs` that holds the fields; None for `attrs` itself

    @classmethod
    def of(cls, table: pd.DataFrame) -> Self:
        stored: dict[Any, Any] = table.attrs.get(cls.key, {}) if cls.key else table.attrs
        return cls(**{field.name: stored[field.name] for field in fields(cls) if field.name in stored})

    def attach(self, table: pd.DataFrame) -> pd.DataFrame:
        values: dict[Any, Any] = {name: value for name, value in asdict(self).items() if value is not None}
        table.attrs = table.attrs | ({self.key: values} if self.key else values)
        return table
