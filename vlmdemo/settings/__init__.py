"""Every option and limit of the process."""

from vlmdemo.settings.reading import FILE_NAME, load_settings, parse_setting
from vlmdemo.settings.values import ModelEntry, Server, Settings

__all__ = ["FILE_NAME", "ModelEntry", "Server", "Settings", "load_settings", "parse_setting"]
