"""The files of a finished batch that can be downloaded, each with the grades and votes given so far."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO

from vlmdemo.evals.batches.grading import export_file
from vlmdemo.evals.batches.storage import results
from vlmdemo.evals.batches.storage.markdown_files import list_markdown_files, write_markdown_archive

_MEDIA_TYPES_BY_FILE_NAME = {
    results.REPORT_HTML: "text/html",
    results.RESULTS_CSV: "text/csv",
    results.RESULTS_JSONL: "application/jsonl",
    results.FIELDS_XLSX: "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
}
_MARKDOWN_ZIP = "markdown.zip"


def list_downloads(folder: Path) -> dict[str, str]:
    """Return the media type of each download that a results folder has, by the file's name."""
    downloads = {name: media_type for name, media_type in _MEDIA_TYPES_BY_FILE_NAME.items() if (folder / name).exists()}
    if any(list_markdown_files(folder)):
        downloads[_MARKDOWN_ZIP] = "application/zip"
    return downloads


def render_links(urls_by_file_name: Mapping[str, str]) -> str:
    """Return the report's link apart from the others, whose files keep server addresses and local paths."""
    links = {name: f'<a href="{url}" download="{name}">{name}</a>' for name, url in urls_by_file_name.items()}
    report_link = links.pop(results.REPORT_HTML, "")
    return f"<span>To send:</span>{report_link}<span>Raw data, not cleaned for sending:</span>{''.join(links.values())}"


def write_download(folder: Path, file_name: str, file: IO[bytes]) -> None:
    """Write out one of the files that `list_downloads` names."""
    if file_name == _MARKDOWN_ZIP:
        write_markdown_archive(folder, file)
    else:
        export_file(results.ResultsFolder(folder), file_name, file)
