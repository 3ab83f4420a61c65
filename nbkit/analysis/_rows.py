"""The rows of a result."""

from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any, ClassVar, Protocol, Self, TypeVar

from markupsafe import Markup

from nbkit.display import _html as html
from nbkit.display._text import plural
from nbkit.errors import MissingDependencyError


class Row(Protocol):
    """A dataclass. `_COLUMNS` names the fields that a table shows, and how."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _COLUMNS: ClassVar[dict[str, html.Column]]


RowT = TypeVar("RowT", bound=Row)


class Rows(tuple[RowT, ...], html.Result):
    """A tuple of plain rows, which shows itself as a table."""

    _kind: type[RowT]

    def __new__(cls, kind: type[RowT], rows: Iterable[RowT]) -> Self:
        self = super().__new__(cls, rows)
        self._kind = kind
        return self

    def to_pandas(self) -> Any:
        """A DataFrame with one column for each field."""
        try:
            import pandas
        except ImportError:
            raise MissingDependencyError("a DataFrame needs pandas. Run `pip install pandas`.") from None
        names = [field.name for field in fields(self._kind)]
        return pandas.DataFrame([[getattr(row, name) for name in names] for row in self], columns=names)

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self._kind, tuple(self)

    def __repr__(self) -> str:
        rest = [f"... and {plural(len(self) - html.MAX_ROWS, 'row')} more"] if len(self) > html.MAX_ROWS else []
        return "(" + ",\n ".join([*map(repr, self[: html.MAX_ROWS]), *rest]) + ")"

    def _html(self) -> Markup:
        return html.block(table(self._kind, self))


def table(kind: type[RowT], rows: Sequence[RowT], *, max_rows: int = html.MAX_ROWS) -> Markup:
    cells = [[getattr(row, name) for name in kind._COLUMNS] for row in rows[:max_rows]]
    # The rows that are left out are only counted.
    return html.table(list(kind._COLUMNS.values()), cells + [[]] * (len(rows) - len(cells)), max_rows=max_rows)
