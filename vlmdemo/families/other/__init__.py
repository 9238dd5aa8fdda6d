"""Any model that belongs to none of the four families, and is therefore not in `FAMILIES`.

How it cuts up a picture is measured from its processor (`measured.py`), or is unknown (`layout.py`). That processor
builds its prompt, and transformers' `generate` runs it, unless a server does both.
"""

from vlmdemo.families.family import Family
from vlmdemo.families.formats.numeric import AssumedGrounding
from vlmdemo.families.other.measured import MeasuredGeometry

OTHER = Family(
    name="Other models",
    package=__name__,
    model_types=("other",),  # No config has this type. It is only the name that answers record.
    geometry=MeasuredGeometry,
    kept_out_of_4bit=(),  # They differ from model to model, so `WholeNetwork` finds them.
    grounding=AssumedGrounding(),  # Unless `formats/table.py` knows the model.
    writes_prompt=False,
    local_runner="generate",
)
