"""The result of a check, and running one so that its failure does not keep the others from running."""

from collections.abc import Callable
from typing import NamedTuple

from vlmdemo.core.errors import UserError, first_line


class Finding(NamedTuple):
    """What a check function returns: whether it passed, and what it saw."""

    ok: bool
    detail: str


class CheckResult(NamedTuple):
    """A finding under its check's name. The fields are the keys of `doctor --json`."""

    check: str  # The check's name.
    ok: bool
    detail: str


def run_check(name: str, check: Callable[[], Finding]) -> CheckResult:
    """Run the check, and turn any error that it raises into a failure."""
    try:
        finding = check()
    except UserError as error:
        return CheckResult(name, False, str(error))
    except Exception as error:
        return CheckResult(name, False, f"{type(error).__name__}: {first_line(error)}")
    return CheckResult(name, finding.ok, finding.detail)
