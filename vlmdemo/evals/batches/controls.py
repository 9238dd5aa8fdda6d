"""The words by which a message about a batch names the setting that would put it right."""

from collections.abc import Sequence


class ControlNames:
    """Names each setting by its flag. The page has a subclass that names its menus and boxes."""

    box_format = "--box-format or the column's box_format"
    date_order = "--date-order dmy or --date-order mdy"
    encoding = "--encoding"
    place_tasks = "--task detect or --task point"
    system = "--system"

    def name_role(self, role: str, heading: str | None = None) -> str:
        """Return how to give a role to this column, or else to any column."""
        return f"--map {'boxes' if role == 'places' else role}={heading or 'HEADING'}"

    def name_label_format(self, *formats: object) -> str:
        """Return how to choose one of these formats for the true boxes, or else any format."""
        return " or ".join(f"--label-format {box_format}" for box_format in formats) or "--label-format"

    def name_fields(self, names: Sequence[str]) -> str:
        """Return how to ask for these fields."""
        return f'--fields "{", ".join(names)}"'
