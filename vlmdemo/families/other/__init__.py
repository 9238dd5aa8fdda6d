"""Any model beside the four families. Nothing is known of how it cuts its input, so it is not one of `FAMILIES`."""

from vlmdemo.families.family import Family
from vlmdemo.families.grounding import Grounding
from vlmdemo.families.other.layout import UnknownGeometry


class _Words(Grounding):
    limitation = "its way of writing coordinates is not known here"


OTHER = Family(
    "Other models", __name__, ("other",), UnknownGeometry, (), _Words(), writes_prompt=False, local_runner="generate"
)
