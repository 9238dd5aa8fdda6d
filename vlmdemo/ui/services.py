"""The objects that last as long as the server, and that all tabs and routes share."""

from dataclasses import dataclass

from vlmdemo.chat.history.history import History
from vlmdemo.core.settings import Settings
from vlmdemo.engine.engine import Engine
from vlmdemo.ui.model_picker import ModelPicker
from vlmdemo.ui.server.uploads import Uploads
from vlmdemo.ui.visitor import Visitors


@dataclass
class Services:
    """What `app.build` creates once and hands to each tab."""

    settings: Settings
    engine: Engine
    picker: ModelPicker
    history: History
    visitors: Visitors
    uploads: Uploads
