"""A check's result, and running one so that its failure leaves the others to be done."""

from collections.abc import Callable
from typing import NamedTuple

from vlmdemo.core.errors import UserError, first_line


class Check(NamedTuple):
    check: str
    ok: bool
    detail: str


def attempt(name: str, work: Callable[[], tuple[bool, str]]) -> Check:
    try:
        return Check(name, *work())
    except UserError as error:
        return Check(name, False, str(error))
    except Exception as error:
        return Check(name, False, f"{type(error).__name__}: {first_line(error)}")
