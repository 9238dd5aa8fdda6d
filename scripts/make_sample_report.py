"""Make assets/sample-report.html from real answers to the example batch.

    python scripts/make_sample_report.py WORKING_FOLDER

The answers stay in the working folder, so a second run asks nothing and only writes the report again.
"""

import argparse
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


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the sample report from real answers.")
    parser.add_argument("folder", type=Path, help="where the answers are kept between runs")
    folder = parser.parse_args().folder

    result = vlmdemo.batch(
        ASSETS / "examples" / "batch" / "questions.csv", out=folder, columns=COLUMNS, max_new_tokens=40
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
