"""The settings and limits of the whole process, as opposed to the options of one request."""

from vlmdemo.core.settings.reading import FILE_NAME, describe_found_file, load_settings, parse_setting
from vlmdemo.core.settings.values import ModelEntry, Server, Settings

__all__ = ["FILE_NAME", "ModelEntry", "Server", "Settings", "describe_found_file", "load_settings", "parse_setting"]
