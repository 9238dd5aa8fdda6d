"""Addresses a sheet's cells by the roles of their columns, which `headings` explains."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.reading.sheets import Row, Sheet

T = TypeVar("T")


class RoleCells(NamedTuple):
    sheet: Sheet
    roles: dict[str, str]  # The heading of each role that has one.

    def get(self, row: Row, role: str) -> Any:
        """Return the row's cell for a role, or None if it has none."""
        heading = self.roles.get(role)
        return None if heading is None else row.cells.get(heading)

    def parse(self, row: Row, role: str, parse: Callable[[Any], T]) -> T:
        return self.parse_value(self.get(row, role), role, parse)

    def parse_value(self, value: Any, role_for_errors: str, parse: Callable[[Any], T]) -> T:
        """Apply a parser of cells. If it fails, the error names the heading of the role's column."""
        try:
            return parse(value)
        except UserError as error:
            raise UserError(f"its {self.roles.get(role_for_errors, role_for_errors)} {error}.") from None

    def list_unused_headings(self) -> list[str]:
        return [heading for heading in self.sheet.headings if heading not in self.roles.values()]
