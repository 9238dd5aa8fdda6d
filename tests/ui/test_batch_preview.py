"""The Batch tab shows a table's first questions before a run, and the run reads the table in the same way."""

import base64
import json
import re
from html import unescape
from types import SimpleNamespace

import pytest

from tests.evals.batches.test_conversions import PAGES, write_pdf
from tests.support import noise, write_clip
from tests.ui.test_batch_tab import Page
from vlmdemo.chat.column import Column
from vlmdemo.families.catalog import DOCUMENT_MODEL
from vlmdemo.ui.parts.tabs.address import TabAddress
from vlmdemo.ui.parts.tabs.event import OutOfDate


@pytest.fixture
def page(tmp_path, fake_hub, monkeypatch):
    monkeypatch.setattr("vlmdemo.ui.batch.tab.render_editor", lambda *arguments, **options: "")
    page = Page(tmp_path)
    for seed, name in enumerate(("a.png", "b.png")):
        noise((200, 100), seed).save(tmp_path / name)
        page.add(tmp_path / name)
    return page


def add_table(page, text, name="table.csv", encoding="utf-8"):
    path = page.item.files[0].with_name(name)
    path.write_text(text, encoding=encoding)
    page.add(path)
    return show(page)


def show(page):
    return page.tab._draw_preview(page.call())[page.tab._preview]


def list_menus(html):
    """Return each menu's name for `pick` and its chosen value, by its label."""
    menus = {}
    for name, label, options in re.findall(r'<select data-pick="(.*?)" aria-label="(.*?)"[^>]*>(.*?)</select>', html):
        menus[unescape(label)] = unescape(name), unescape(re.search(r'value="([^"]*)" selected', options)[1])
    return menus


def choose(page, label, value):
    name, _ = list_menus(show(page))[label]
    return page.tab.handle_choice(page.call(SimpleNamespace(name=name, value=value)))[page.tab._preview]


def run(page):
    page.run()
    results = page.history.get_results_folder(page.item) / "results.jsonl"
    return [json.loads(line) for line in results.read_text(encoding="utf-8").splitlines()]


def test_a_plain_table_shows_its_first_questions_and_only_the_menus_for_roles(page):
    shown = add_table(page, "file,prompt,expected,id\n" + "".join(f"a.png,Q{n}?,A{n},{n}\n" for n in range(5)))
    assert re.findall(r'class="prompt">(.*?)<', shown) == ["Q0?", "Q1?", "Q2?"]
    assert shown.count("<img") == 3
    assert "Right answer:</span> A0" in shown
    roles = {label: value for label, (_, value) in list_menus(shown).items()}
    assert roles == {
        "Role of file": "file",
        "Role of prompt": "prompt",
        "Role of expected": "expected",
        "Role of id": "",
    }


def test_chosen_roles_are_shown_and_run_even_after_a_restart(page, tmp_path):
    assert 'class="warn"' in add_table(page, "photo,ask,gold\na.png,What?,cat")
    for heading, role in (("photo", "file"), ("ask", "prompt"), ("gold", "expected")):
        shown = choose(page, f"Role of {heading}", role)
    assert "Right answer:</span> cat" in shown
    restarted = Page(tmp_path, page.item.id)
    assert list_menus(show(restarted)) == list_menus(shown)
    (line,) = run(restarted)
    assert (line["file"], line["prompt"], line["expected"]) == ("a.png", "What?", ["cat"])


def test_a_column_can_be_left_out_and_the_choice_reset(page):
    add_table(page, "file,prompt,answer\na.png,What?,cat")
    assert "No right answer is given" in choose(page, "Role of answer", "")
    page.tab.handle_choice(page.call(SimpleNamespace(name="reset", value="")))
    assert "Right answer:</span> cat" in show(page)


def test_choices_stay_with_their_table(page):
    add_table(page, "file,prompt,answer\na.png,What?,cat")
    choose(page, "Role of answer", "")
    assert "Right answer:</span> dog" in add_table(page, "file,prompt,answer\na.png,What?,dog", "other.csv")


def test_a_page_that_has_not_shown_a_choice_cannot_run_the_batch(page):
    add_table(page, "file,prompt,answer\na.png,What?,cat")
    other = page.call()
    other.address = TabAddress(revision=page.item.state.revision)
    other.page = SimpleNamespace(id="another page")
    choose(page, "Role of answer", "")
    with pytest.raises(OutOfDate):
        page.tab.start_batch(other)


def test_two_columns_of_right_answers_are_a_choice(page):
    shown = add_table(page, "file,prompt,answer,ground_truth\na.png,What?,dog,cat")
    assert "expected" not in [value for _, value in list_menus(shown).values()]
    assert "Right answer:</span> dog" in choose(page, "Role of answer", "expected")


def test_true_boxes_are_drawn_in_the_chosen_format(page):
    page.opened.tab_state.controls["task"] = "detect"
    shown = add_table(page, 'file,prompt,bbox\na.png,cat,"[250, 500, 750, 900]"')
    assert list_menus(shown)["True boxes are"][1] == ""
    assert 'x="50" y="50" width="100" height="40"' in choose(page, "True boxes are", "xyxy/1000")
    assert json.loads(run(page)[0]["expected"][0]) == [[50, 50, 150, 90]]


@pytest.mark.parametrize(
    ("task", "table", "said"),
    [
        ("detect", 'file,prompt,bbox\na.png,cat,"5,5,40,30"', "xywh/pixels in the menu “True boxes are”"),
        ("detect", 'file,prompt,bbox\na.png,cat,"50,50,4,3"', "xywh/pixels in the menu “True boxes are”"),
        ("", "file,prompt,answer,gt\na.png,What?,dog,cat", "“Right answer” in the menu of “gt”"),
        ("", "file,prompt,A,B,C,answer\na.png,What?,x,y,z,1", "“Right option, counted from 0” in the menu of"),
        ("", "file,prompt,answer\na.png,When?,09/01/2019", "the menu “Dates are”"),
        ("", "Scan,Frage\na.png,Wer?", "“File” in a column’s menu"),
        ("", "file,Total\na.png,5", "type “Total” under Fields"),
    ],
)
def test_a_message_names_the_pages_control_and_no_flag(page, task, table, said):
    page.opened.tab_state.controls["task"] = task
    shown = add_table(page, table)
    assert said in shown
    assert " --" not in shown


def test_the_order_of_dates_is_a_choice(page):
    page.opened.tab_state.controls["fields"] = "date"
    assert list_menus(add_table(page, "file,date\na.png,09/01/2019"))["Dates are"][1] == ""
    shown = choose(page, "Dates are", "dmy")
    assert list_menus(shown)["Dates are"][1] == "dmy"
    assert "Answer in JSON with the keys date." in shown


def test_what_a_schema_cannot_enforce_is_said_before_the_run(page):
    page.opened.tab_state.controls["fields"] = json.dumps({"properties": {"tags": {"uniqueItems": True}}})
    assert "uniqueItems in tags" in add_table(page, "file,prompt\na.png,What?")


def test_an_encoding_is_named_with_a_line_as_read_and_can_be_changed(page):
    prompt = "Какой город изображён на этой фотографии?"
    shown = add_table(page, f"file,prompt,expected\na.png,{prompt},Москва", encoding="cp1251")
    assert "1251" in list_menus(shown)["Text is read as"][1]
    assert prompt in re.search("<samp>(.*)</samp>", shown)[1]
    misread = prompt.encode("cp1251").decode("cp1252")
    assert misread in re.search("<samp>(.*)</samp>", choose(page, "Text is read as", "cp1252"))[1]
    assert page.item.state.controls["encoding"] == "cp1252"
    assert run(page)[0]["prompt"] == misread


def test_several_pictures_stand_in_their_places(page):
    shown = add_table(page, "image_1,image_2,question,answer\na.png,b.png,Is <image 2> like <image 1>?,no")
    assert re.findall(r'(?:class="prompt"|<figcaption)>(.*?)<', shown) == ["Is", "b.png", "like", "a.png", "?"]


def test_a_picture_inside_the_table_is_shown(page):
    picture = base64.b64encode(page.item.files[0].read_bytes()).decode()
    assert 'src="data:image/jpeg' in add_table(page, json.dumps({"image": picture, "question": "What?"}), "t.jsonl")


def test_a_file_that_was_not_uploaded_is_not_shown(page, tmp_path):
    noise((8, 8), 0).save(tmp_path / "private.png")
    shown = add_table(page, f"file,prompt\nprivate.png,One?\n{tmp_path / 'private.png'},Two?")
    assert "<img" not in shown
    assert "was not uploaded" in shown


def test_the_tables_text_stays_text(page):
    shown = add_table(page, 'file,prompt,expected,<u>"x"\na.png,<u>Who?,<u>me,1\n<u>.png,What?,it,2')
    assert "<u>" not in shown
    assert "&lt;u&gt;Who?" in shown
    assert "Right answer:</span> 1" in choose(page, 'Role of <u>"x"', "expected")


def test_a_conversion_names_each_files_reference_and_offers_its_markdown(page, tmp_path):
    write_pdf(tmp_path / "log.pdf", PAGES)
    (tmp_path / "a.md").write_text("A cat.")
    page.add(tmp_path / "log.pdf", tmp_path / "a.md")
    page.opened.tab_state.controls["task"] = "markdown"
    references = dict(re.findall(r"<li><b>(.*?)</b>: (.*?)</li>", unescape(show(page))))
    assert references == {"a.png": "a.md", "b.png": "no text layer, so not scored", "log.pdf": "the PDF's own text"}
    assert [line["reference"] for line in run(page)] == ["file", None, *["text layer"] * 3]
    assert 'download="markdown.zip"' in page.outcome()


def test_a_pdf_with_no_question_is_offered_for_conversion(page, tmp_path):
    assert "Convert to Markdown" not in show(page)
    write_pdf(tmp_path / "log.pdf", PAGES)
    page.add(tmp_path / "log.pdf")
    assert 'data-pick="task" value="markdown">Convert to Markdown' in show(page)
    updates = page.tab.handle_choice(page.call(SimpleNamespace(name="task", value="markdown")))
    assert 'aria-label="References"' in updates[page.tab._preview]
    assert "Convert to Markdown" not in updates[page.tab._preview]


def test_true_spans_are_shown_as_times_with_a_frame_from_the_first(page, tmp_path):
    page.opened.tab_state.controls["task"] = "when"
    page.add(write_clip(tmp_path / "clip.mp4", 50))
    shown = add_table(page, "video,event,start,end\nclip.mp4,a cat,2,4\nclip.mp4,a dog,none,\n")
    assert re.findall(r"Right answer:</span> (.*?)<", shown) == ["0:02.0 to 0:04.0", "not found"]
    assert re.findall(r"<figcaption>(.*?)<", shown) == ["clip.mp4, at 0:03.0", "clip.mp4"]
    assert "start, end for the true spans" in shown


def test_a_conversion_suggests_a_model_for_documents_if_one_is_offered_and_missing(page):
    columns = page.item.conversation.columns
    columns[:] = [Column("HuggingFaceTB/SmolVLM-256M-Instruct")]
    page.opened.tab_state.controls["task"] = "markdown"
    assert "granite-docling" not in show(page)
    page.tab.picker.list_models = lambda typed_models: [SimpleNamespace(model=DOCUMENT_MODEL)]
    assert "granite-docling" in show(page)
    columns.append(Column(DOCUMENT_MODEL))
    assert "granite-docling" not in show(page)
