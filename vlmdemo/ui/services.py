"""The objects that the whole page shares."""

import dataclasses

from vlmdemo.chat.history.history import History
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.visitor import Visitors


@dataclasses.dataclass
class Services:
    settings: Settings
    engine: Engine
    picker: ModelPicker
    history: History
    visitors: Visitors
    uploads: Uploads
