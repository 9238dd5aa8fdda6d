"""Batches that convert documents to Markdown: references, scores, files, the verdict and the report."""

import csv
import io
import json
import zipfile
from pathlib import Path

import pytest

from tests.fake_server import WAIT
from tests.support import noise
from vlmdemo.cli import main
from vlmdemo.core.errors import ModelUnable, UserError
from vlmdemo.evals.batches.questions import BatchSpec
from vlmdemo.evals.batches.reading.sources import read_uploads
from vlmdemo.evals.batches.reporting.standings import compute_standing, slim_line
from vlmdemo.evals.batches.reporting.verdict import build_verdict
from vlmdemo.evals.batches.running.page_split import split_among_pages
from vlmdemo.evals.batches.storage.markdown_files import name_markdown_files, write_markdown_archive
from vlmdemo.families.documents.markdown import write_markdown
from vlmdemo.families.documents.parsing import parse_document

PAGES = [
    "The harbour office counted 412 boats in spring and sold permits to most of them.",
    "Repairs to the northern pier cost 9,300 crowns and took the whole summer.",
    "By winter only 57 boats remained, since the ice came early that year.",
]


def write_pdf(path, texts):
    """Write a PDF with one line of text in the middle of each page."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(texts)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(texts)}>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    for text in texts:
        content = f"BT /F 8 Tf 20 150 Td ({text}) Tj ET" if text else ""
        resources = "/Resources<</Font<</F 3 0 R>>>>"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 400 300]{resources}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(content)}>>stream\n{content}\nendstream")
    body = "".join(f"{number} 0 obj\n{content}\nendobj\n" for number, content in enumerate(objects, 1))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF")


def as_doctags(text):
    return f"<doctag><text><loc_20><loc_230><loc_480><loc_260>{text}</text></doctag>"


def convert(batch, *flags, source="docs", **others):
    return batch.run("--task=markdown", "--budget=64", *flags, source=source, **others)


def test_pages_are_scored_against_the_text_layer_and_joined_in_one_file(batch):
    write_pdf("docs/log.pdf", PAGES)
    batch.say_in_turn(as_doctags(PAGES[0]), as_doctags(PAGES[1].replace("9,300", "9,800")), PAGES[2])
    assert convert(batch) == 0
    first, second, third = batch.lines()
    assert (first["correct"], third["correct"], first["reference"]) == (1, 1, "text layer")
    assert (second["lost_numbers"], second["invented_numbers"], second["table_score"]) == (["9,300"], ["9,800"], None)
    assert "1 number lost and 1 invented" in batch.said
    assert "the PDF's own text for 3 pages" in batch.said
    assert "box format" not in batch.said  # A page's format says how its boxes are written.
    markdown = Path("out/markdown/1/log.md").read_text()
    assert markdown.index(PAGES[0]) < markdown.index("9,800") < markdown.index(PAGES[2])
    row = list(csv.DictReader(io.StringIO(batch.files()["results.csv"].decode("utf-8-sig"))))[1]
    assert (row["lost_numbers"], row["answer"]) == ("9,300", second["markdown"])

    archive = io.BytesIO()
    write_markdown_archive(Path("out"), archive)
    assert zipfile.ZipFile(archive).read("markdown/1/log.md").decode() == markdown


def test_the_report_has_reading_views_that_share_the_pages_picture(batch):
    write_pdf("docs/log.pdf", PAGES[:1])
    batch.say(as_doctags(PAGES[0].replace("412", "442")))
    convert(batch, columns=("far", "far,budget=128"))
    report = batch.files()["report.html"].decode()
    (row,) = json.loads(report.split('id="rows">')[1].split("</script>")[0])["rows"]
    for cell in row["cells"]:
        assert "reading-lost" in cell["html"]
        assert "442</mark>" in cell["html"]
        assert "loc_" not in cell["html"]
        assert cell["figures"] == ["Lost 1 number: 412", "Invented 1 number: 442"]
    assert report.count(";base64,") == 1


@pytest.mark.parametrize("layers", [PAGES, ["", "", ""], [PAGES[0], "", PAGES[2]]], ids=["text", "scan", "mixed"])
def test_a_reference_for_the_whole_document_is_divided_among_its_pages(batch, layers):
    write_pdf("docs/log.pdf", layers)
    batch.say_in_turn(PAGES[0], PAGES[1].replace("9,300 ", ""), PAGES[2])
    convert(batch)
    assert ["correct" in line for line in batch.lines()] == [bool(layer) for layer in layers]

    Path("docs/log.md").write_text(" ".join(PAGES))
    convert(batch)
    assert batch.asked == 3
    assert "Not used" not in batch.said
    assert [line["reference"] for line in batch.lines()] == ["file"] * 3
    assert [line["lost_numbers"] for line in batch.lines()] == [[], ["9,300"], []]
    assert [line["correct"] == 1 for line in batch.lines()] == [True, False, True]


def test_a_scans_pages_are_all_scored_in_the_run_that_converts_them(batch):
    write_pdf("docs/log.pdf", ["", "", ""])
    Path("docs/log.txt").write_text("\n\n".join(PAGES), encoding="utf-16")
    batch.say_in_turn(*PAGES)
    convert(batch)
    assert [line["correct"] for line in batch.lines()] == [1, 1, 1]


def test_a_table_gives_the_text_of_a_document_or_picks_a_page(batch):
    write_pdf("a.pdf", PAGES)
    write_pdf("b.pdf", PAGES)
    Path("b.md").write_text("\f".join(PAGES))
    Path("table.csv").write_text(f'file,page,expected\na.pdf,,"{" ".join(PAGES)}"\nb.pdf,2,\n')
    batch.say_in_turn(*PAGES, PAGES[1])
    assert convert(batch, source="table.csv") == 0
    assert [(line["reference"], line["correct"]) for line in batch.lines()] == [("expected", 1)] * 3 + [("file", 1)]
    assert "is good enough on these 4 pages" in batch.said
    assert "Only these pages were asked for: 2" in Path("out/markdown/1/b.md").read_text()


def test_a_metric_compares_the_text_without_its_markup(batch):
    write_pdf("docs/log.pdf", [PAGES[0].replace("harbour", "har- bour")])
    batch.say(as_doctags(PAGES[0]))
    convert(batch, "--metric=cer")
    assert (batch.lines()[0]["cer"], batch.lines()[0]["correct"]) == (0, 1)


def test_a_failed_page_is_said_in_the_file_and_asked_again(batch):
    write_pdf("docs/deep/log.pdf", PAGES[:2])
    batch.say_in_turn(PAGES[0])
    batch.server.replies.append((403, {}, {"error": {"message": "Not now"}}))
    assert convert(batch) == 1
    assert "Page 2 is missing" in Path("out/markdown/1/deep/log.md").read_text()
    batch.say(PAGES[1])
    assert convert(batch) == 0
    assert batch.asked == 3
    assert "missing" not in Path("out/markdown/1/deep/log.md").read_text()


def test_a_page_that_the_model_cannot_do_loses_its_numbers(batch, monkeypatch):
    def refuse(engine, request):
        raise ModelUnable("It cannot read.")
        yield

    write_pdf("docs/log.pdf", PAGES[:1])
    monkeypatch.setattr("vlmdemo.engine.engine.Engine.answer", refuse)
    assert convert(batch) == 1
    assert (batch.lines()[0]["correct"], batch.lines()[0]["lost_numbers"]) == (0, ["412"])


def test_a_stopped_conversion_says_what_is_missing_and_resumes(batch, monkeypatch):
    def stop_after_a_line(printer, line):
        raise KeyboardInterrupt

    write_pdf("docs/log.pdf", PAGES)
    batch.say_in_turn(PAGES[0])
    batch.server.script = [WAIT]
    with monkeypatch.context() as patch:
        patch.setattr("vlmdemo.cli.batch._BatchPrinter._print_line", stop_after_a_line)
        assert convert(batch) == 130
    markdown = Path("out/markdown/1/log.md").read_text()
    assert PAGES[0] in markdown
    assert "Page 3 is missing: the batch stopped before it" in markdown
    batch.say_in_turn(*PAGES[1:])
    convert(batch)
    assert [line["correct"] for line in batch.lines()] == [1, 1, 1]


def test_markdown_files_are_removed_only_while_they_are_ours(batch):
    convert(batch, source="in")
    assert "No page had a reference" in batch.said
    edited = Path("out/markdown/1/a.md")
    original = edited.read_bytes()
    edited.write_text("Corrected by hand")
    assert convert(batch, source="in") != 0
    assert edited.read_text() == "Corrected by hand"
    edited.write_bytes(original)
    batch.run()
    assert not Path("out/markdown").exists()


def test_a_link_in_place_of_the_markdown_folder_is_refused(batch):
    Path("out").mkdir()
    Path("mine").mkdir()
    Path("out/markdown").symlink_to(Path("mine").resolve())
    assert convert(batch, source="in") != 0
    assert (batch.asked, list(Path("mine").iterdir())) == (0, [])


def test_markdown_files_get_different_names_inside_their_folder():
    files = ["a.pdf", "A.png", "x/a.pdf", "b.pdf", "../b.pdf", "/scans/c.pdf", "a.pdf.tif"]
    names = ["a.pdf.md", "A.png.md", "x/a.md", "b.md", "b (2).md", "scans/c.md", "a.pdf (2).md"]
    assert name_markdown_files(files) == names


def test_an_uploaded_reference_is_no_input(tmp_path):
    paths = [tmp_path / name for name in ("1/a.png", "2/a.MD", "3/other.txt")]
    for path in paths:
        path.parent.mkdir()
        path.write_text("Some text")
    noise((8, 8), 0).save(paths[0])
    (question,), notes, _ = read_uploads(paths, BatchSpec(task="markdown"))
    assert question.reference == (paths[1], "Some text")
    assert notes[0].startswith("Not used: other.txt.")
    paths[1].write_text(" ")
    with pytest.raises(UserError, match=r"The reference a\.MD is empty"):
        read_uploads(paths, BatchSpec(task="markdown"))


def split(reference, guides):
    return [write_markdown(part).strip() for part in split_among_pages(parse_document(reference), guides)]


def test_a_page_that_the_model_skipped_or_made_up_keeps_its_part():
    middle = f"{PAGES[1]} Nobody could say who had ordered the extra timber for it."
    pages = [PAGES[0], middle, PAGES[2]]
    assert split("\n\n".join(pages), [PAGES[0], "", PAGES[2]]) == pages
    assert split("\n\n".join(pages), [PAGES[0], "cats purr", PAGES[2]]) == pages
    assert split("\n\n".join(pages), ["", middle, PAGES[2]])[2] == PAGES[2]
    assert split("\n\n".join(PAGES), [PAGES[0], "", PAGES[1], PAGES[2]]) == [PAGES[0], "", *PAGES[1:]]


def test_pages_are_divided_despite_repeats_and_a_layers_own_order():
    assert split("\n\n".join([PAGES[0]] * 3), [PAGES[0]] * 3) == [PAGES[0]] * 3
    parts = split("\n\n".join([*PAGES, "The end."]), [f"{PAGES[1]} {PAGES[0]}", f"The end. {PAGES[2]}"])
    assert parts == [f"{PAGES[0]}\n\n{PAGES[1]}", f"{PAGES[2]}\n\nThe end."]


def make_standing(spec, score, lost, page_count, reference="text layer"):
    line = {"file": "a.pdf", "prompt": "", "expected": [], "asked_page": None, "task": "markdown", "text": ""}
    line |= {"seconds": 1, "visual_tokens": 64, "weights_bytes": None, "correct": score, "reference": reference}
    line |= {"lost_numbers": ["1"] * lost, "invented_numbers": [], "table_score": None, "findings": []}
    return compute_standing(spec, spec, [slim_line(line | {"page": page + 1}) for page in range(page_count)])


def test_a_trade_off_is_stated_even_on_one_page():
    verdict = build_verdict([make_standing("m/a", 0.97, 5, 1), make_standing("m/a,4bit", 0.9, 2, 1)])
    assert (
        "m/a in full precision has the better text (97.0% against 90.0%), "
        "but m/a,4bit loses fewer numbers (2 against 5)."
    ) in verdict.advice
    assert verdict.advice.startswith("No column is good enough")
    assert verdict.winner is None


@pytest.mark.parametrize(("lost", "winner"), [(0, "m/a"), (1, "m/a"), (3, None)])
def test_a_column_that_is_clearly_worse_on_numbers_does_not_win(lost, winner):
    assert build_verdict([make_standing("m/a", 0.99, lost, 8), make_standing("m/b", 0.9, 1, 8)]).winner == winner


def test_an_ocr_layer_is_named_as_weaker():
    assert "weaker reference" in build_verdict([make_standing("m/a", 1, 0, 1, "OCR layer")]).grading


def test_a_reference_that_a_model_wrote_is_exposed_by_the_text_layer(batch):
    write_pdf("docs/log.pdf", PAGES[:1])
    misread = PAGES[0].replace("412", "442")
    batch.say(misread)
    Path("docs/log.md").write_text(misread)
    convert(batch)
    assert "The reference log.md itself differs from the PDF's own text" in batch.said

    Path("docs/log.md").write_text(PAGES[0])
    convert(batch)
    assert "itself differs" not in batch.said


@pytest.mark.parametrize(
    ("page_count", "beside", "said"),
    [
        (1, PAGES[0].replace("412", "7"), "Match with log.md"),
        (1, "", "Match with the PDF's text layer: 100%"),  # The shell has just made it, for `> log.md`.
        (2, PAGES[0], "To check the pages against log.md, run a batch"),
    ],
)
def test_ask_takes_up_a_reference_beside_its_file(batch, capsys, page_count, beside, said):
    write_pdf("docs/log.pdf", PAGES[:page_count])
    Path("docs/log.md").write_text(beside)
    batch.say(PAGES[0])
    flags = ["--task=markdown", "--budget=64", "--model=far", "--settings=listed.toml", "--device=cpu"]
    assert main(["ask", "docs/log.pdf", *flags]) == 0
    assert said in capsys.readouterr().err
