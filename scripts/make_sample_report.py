"""Make assets/sample-report.html from real answers to the example batch.

    python scripts/make_sample_report.py WORKING_FOLDER

The answers stay in the working folder, so a second run asks nothing and only writes the report again.
"""

import argparse
import os
import platform
import shutil
from pathlib import Path

import vlmdemo

ASSETS = Path(__file__).resolve().parents[1] / "assets"
# The small model with one crop and with five, and the larger one with one: is more detail worth more than more weights?
COLUMNS = (
    "HuggingFaceTB/SmolVLM-256M-Instruct,budget=64",
    "HuggingFaceTB/SmolVLM-256M-Instruct,budget=320",
    "HuggingFaceTB/SmolVLM-500M-Instruct,budget=64",
)
MAX_BYTES = 1_500_000
TITLE = "Recorded sample: does a larger model or a larger budget read small print better?"


def describe_recording() -> str:
    """Return the note that says where the answers come from."""
    return (
        f"These are real answers, recorded on the date above on the CPU of a {platform.system()} "
        f"{platform.machine()} machine. "
        "The files and questions are the Batch tab's example, so you can run the same batch with your own models."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the sample report from real answers.")
    parser.add_argument("folder", type=Path, help="where the answers are kept between runs")
    folder = parser.parse_args().folder

    os.environ["VLMDEMO_DEVICE"] = "cpu"  # The note says so.
    result = vlmdemo.batch(
        ASSETS / "examples" / "batch" / "questions.csv",
        out=folder,
        columns=COLUMNS,
        max_new_tokens=40,
        title=TITLE,
        note=describe_recording(),
    )
    errors = [line["error"] for line in result["results"] if "error" in line]
    if errors:
        raise SystemExit(f"{len(errors)} cells failed. The first error: {errors[0]}")
    size = Path(result["report"]).stat().st_size
    if size > MAX_BYTES:
        raise SystemExit(f"The report has {size:,} bytes; the limit is {MAX_BYTES:,}.")
    shutil.copyfile(result["report"], ASSETS / "sample-report.html")
    print(result["verdict"])
    print(f"Wrote assets/sample-report.html, {size:,} bytes.")


if __name__ == "__main__":
    main()
