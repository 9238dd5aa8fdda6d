"""Tables that can be read in more than one way, and the options that say which is meant."""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest

import vlmdemo
from tests.evals.batches.test_tables import workbook
from tests.support import DATA
from vlmdemo.core.errors import UserError
from vlmdemo.evals.batches.questions import BatchSpec, TableError
from vlmdemo.evals.batches.reading.prompts import place_files
from vlmdemo.evals.batches.reading.sources import read_source
from vlmdemo.evals.scoring.scorer import ScoringContext, score_answer

PICTURES = DATA / "tables/pictures"
ROW = {"image": "one.png", "question": "Which?"}


@pytest.fixture
def read(tmp_path):
    shutil.copytree(PICTURES, tmp_path, dirs_exist_ok=True)

    def read(content, name="table.csv", **choices):
        path = tmp_path / name
        if isinstance(content, list | dict):
            content = json.dumps(content)
        if hasattr(content, "save"):
            content.save(path)
        elif content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_source(path, BatchSpec(**choices), tmp_path / "out")

    return read


def list_expected(question_set):
    return [answer for question in question_set.questions for answer in question.expected]


@pytest.mark.parametrize(
    ("encoding", "prompt", "answer"),
    [
        ("cp1250", "Jakie to miasto?", "Łódź"),
        ("cp1251", "Какой город?", "Москва"),
        ("shift_jis", "どこの都市ですか?", "東京"),
        ("cp1252", "Which city?", "Zürich"),
        ("cp1252", "Total?", "£5.00"),
        ("cp1252", "Total?", "5 €"),
    ],
)
def test_an_encoding_is_detected_and_shown(read, encoding, prompt, answer):
    line = f"one.png,{prompt},{answer}"
    question_set = read(f"file,prompt,expected\n{line}".encode(encoding))
    assert list_expected(question_set) == [answer]
    assert question_set.table.sample_line == line
    assert f"read as {question_set.table.encoding}. One line then reads: {line}" in " ".join(question_set.notes)


def test_the_telling_line_may_come_late_and_the_user_has_the_last_word(read):
    plain_rows = f"one.png,{'Who? ' * 30},\n" * 1500
    content = f"file,prompt,expected\n{plain_rows}two.png,Какой город?,Москва".encode("cp1251")
    assert list_expected(read(content)) == ["Москва"]
    assert list_expected(read(content, encoding="cp1252")) == ["Ìîñêâà"]


def test_one_pasted_byte_does_not_garble_utf8(read):
    (question,) = read(b"file,prompt,expected\none.png,What\x92s this?,Z\xc3\xbcrich").questions
    assert question.prompt == "What\u2019s this?"
    assert question.expected == ("Zürich",)


def test_a_null_character_and_a_markdown_fence_are_named(read):
    with pytest.raises(UserError, match="row 3: it holds a NUL"):
        read("file,prompt\none.png,Who?\ntwo.png,Wh\0y?")
    question_set = read("Here it is:\n\n```csv\nfile,prompt\none.png,Who?\n```\nAnything else?")
    assert [question.prompt for question in question_set.questions] == ["Who?"]
    assert "Markdown code fence" in " ".join(question_set.notes)


@pytest.mark.parametrize("layout", ["list", "columns"])
def test_numbered_options_count_from_where_the_table_shows(read, layout):
    options = {"options": ["w", "x", "y", "z"]} if layout == "list" else dict(zip("ABCD", "wxyz", strict=True))

    def read_letters(*answers, **choices):
        rows = [ROW | options | {"question": f"Q{answer}?", "answer": answer} for answer in answers]
        return "".join(list_expected(read(rows, **choices)))

    assert read_letters(1, 2, 3, 4) == "ABCD"
    assert read_letters(0, 3) == "AD"
    assert read_letters("(B)", "C. y") == "BC"
    assert read_letters(1, 2, roles={"index1": "answer"}) == "AB"
    for answers in ([1, 2], [0, 4]):
        with pytest.raises(UserError, match="--map index0=answer or --map index1=answer"):
            read_letters(*answers)
    with pytest.raises(UserError, match="row 1: its right answer '4' is no option's number"):
        read_letters(4, roles={"index0": "answer"})


def test_a_blank_option_keeps_the_letters_of_the_others(read):
    (question,) = read("file,prompt,A,B,C,D,answer\none.png,Which?,x,,z,,C").questions
    assert question.prompt.splitlines()[1:3] == ["A. x", "C. z"]


@pytest.mark.parametrize(
    ("value", "number_format", "answers"),
    [(1234.56, "#,##0", ["1,235", "1234.56"]), (12.5, "0", ["13", "12.5"]), (2.675, "0.00", ["2.68", "2.675"])],
)
def test_a_rounded_number_is_right_as_shown_and_as_stored(read, value, number_format, answers):
    book = workbook(["file", "prompt", "total"], ["one.png", "Total?", value], formats={"C2": number_format})
    assert list_expected(read(book, roles={"expected": "total"})) == answers
    assert list_expected(read(book, fields="total")) == [json.dumps({"total": answer}) for answer in answers]


@pytest.mark.parametrize(("number_format", "order"), [("dd/mm/yyyy", "dmy"), ("m/d/yy", "mdy"), ("mm-dd-yy", None)])
def test_a_date_cell_gives_the_order_of_its_format(read, number_format, order):
    book = workbook(["file", "date"], ["one.png", date(2019, 1, 9)], formats={"B2": number_format})
    assert read(book, fields="date").questions[0].date_order == order


def test_other_rows_or_the_user_give_the_order_of_dates(read):
    table = "file,prompt,expected\none.png,When?,09/01/2019\n"
    assert read(table + "two.png,When?,25/12/2018").questions[0].date_order == "dmy"
    assert read(table + "two.png,When?,12/25/2018").questions[0].date_order == "mdy"
    assert read(table, date_order="mdy").questions[0].date_order == "mdy"
    assert read(table).questions[0].date_order is None
    assert "--date-order" in " ".join(read(table).notes)


def test_each_column_has_its_own_order_of_dates(read):
    rows = ["25/12/2018,12/25/2018,", "09/01/2019,,", ",09/01/2019,", "09/01/2019,09/01/2019,", ",,09/01/2019"]
    table = "file,prompt,sent,due,paid\n" + "\n".join(f"one.png,Q{at}?,{row}" for at, row in enumerate(rows))
    question_set = read(table, fields="sent, due, paid")
    assert [question.date_order for question in question_set.questions] == [None, "dmy", "mdy", None, None]
    assert "date_order" in question_set.table.open_choices
    _, undecided = read("file,sent,due\none.png,25/12/2018,\ntwo.png,,09/01/2019", fields="sent, due").questions
    assert undecided.date_order is None


def test_a_score_that_depends_on_an_unknown_order_of_dates_is_unsure(read):
    (question,) = read("file,prompt,expected\none.png,When?,09/01/2019").questions
    context = ScoringContext(question.prompt, date_order=question.date_order)
    replies = ["09/01/2019", "9 January 2019", "September 1, 2019", "2019-01-09", "01/09/2019", "3 March 2019"]
    are_unsure = [bool(score_answer(reply, question.expected, context).get("unsure")) for reply in replies]
    assert are_unsure == [False, True, True, True, True, False]


def test_a_day_number_is_a_date_only_where_one_is_asked_for(read):
    table = "file,prompt,expected\none.png,What is the date?,45355\none.png,What is the invoice number?,45355"
    assert [question.expected for question in read(table).questions] == [("45355", "2024-03-04"), ("45355",)]


def test_the_ways_to_read_a_cell_all_score_as_right(read):
    def score(question, reply):
        context = ScoringContext(question.prompt, date_order=question.date_order)
        return score_answer(reply, question.expected, context)["correct"]

    rows = [["one.png", "Date?", date(2019, 1, 9)], ["one.png", "Total?", 1234.56], ["one.png", "Due date?", 45355]]
    book = workbook(["file", "prompt", "expected"], *rows, formats={"C2": "dd/mm/yyyy", "C3": "#,##0"})
    day, total, serial = read(book).questions
    assert [score(day, reply) for reply in ("09/01/2019", "01/09/2019")] == [1, 0]
    assert [score(total, reply) for reply in ("1234.56", "1,235", "1234")] == [1, 1, 0]
    assert score(serial, "4 March 2024") == 1


def test_two_right_answers_that_differ_stop_the_batch(read):
    table = "file,prompt,answer,ground_truth\none.png,Who?,Kim,kim\n"
    assert list_expected(read(table)) == ["Kim"]
    table += "two.png,Who?,Kim,Lee"
    with pytest.raises(TableError, match=r"row 3.*--map expected=answer or --map expected=ground_truth") as raised:
        read(table)
    assert raised.value.table.roles["file"] == "file"
    assert list_expected(read(table, roles={"expected": "ground_truth"})) == ["kim", "Lee"]
    assert list_expected(read(table, roles={"expected": ""})) == []


def test_the_text_to_read_is_never_sent(read):
    (question,) = read("image,text\none.png,OPEN", task="read").questions
    assert question.prompt == ""
    assert question.expected == ("OPEN",)


def test_ones_and_zeros_that_count_stay_numbers(read):
    assert list_expected(read("file,prompt,answer\none.png,How many are there?,1\ntwo.png,How many?,0")) == ["1", "0"]


def test_a_sheet_of_fields_asks_for_their_names(read):
    with pytest.raises(UserError, match='--fields "Company, Date, Total"'):
        read("File,Company,Date,Total\none.png,Alba,2020-01-02,5")


def test_a_broken_metadata_table_is_not_passed_over(read, tmp_path):
    (tmp_path / "metadata.csv").write_text("file_name,question,answer\none.png,Red, or blue?,red")
    with pytest.raises(UserError, match=r"metadata\.csv, row 2: it has more cells"):
        read(None, ".")
    (tmp_path / "metadata.csv").write_text("camera,lens\nX,50")
    assert "read without its metadata" in " ".join(read(None, ".").notes)


def test_linked_folders_are_read_once(read, tmp_path):
    (tmp_path / "set").mkdir()
    try:
        for name, target in {"linked": PICTURES, "loop": tmp_path / "set", "up": tmp_path}.items():
            (tmp_path / "set" / name).symlink_to(target, target_is_directory=True)
    except OSError:
        pytest.skip("This account may not make symbolic links.")
    assert [question.file for question in read(None, "set").questions] == ["linked/one.png", "linked/two.png"]


def test_a_file_is_never_taken_for_another_of_its_name(read, tmp_path):
    for folder, picture in {"train": "one.png", "val": "two.png"}.items():
        (tmp_path / folder).mkdir()
        shutil.copy(tmp_path / picture, tmp_path / folder / "1.png")
    names = ["1.png", "server/val/1.png", "train/one.png", "a/two.png", "b/two.png"]
    questions = read("file\n" + "\n".join(names), prompts=["Who?"]).questions
    assert [question.path for question in questions] == [None, tmp_path / "val/1.png", None, tmp_path / "two.png", None]
    assert "--files" in questions[0].problem
    assert read("file\n1.png", prompts=["Who?"], files=tmp_path / "val").questions[0].path == tmp_path / "val/1.png"


def test_a_conversation_shows_each_question_the_pictures_so_far(read):
    texts = ["<image>What?", "red", "And <image>, next to it?", "blue"]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    text_only = {"messages": messages[:2], "images": []}
    question_set = read([{"messages": messages, "images": ["one.png", "two.png"]}, text_only])
    first, second = question_set.questions
    assert first.arrange_parts([1]) == [1, "What?"]
    assert second.arrange_parts([1, 2]) == [1, "And ", 2, ", next to it?"]
    assert "Left out as having no file: 1 row. The first is row 2." in question_set.notes


@pytest.mark.parametrize(
    ("rows", "asked"),
    [
        ([ROW, {"video": "two.png", "question": "Why?"}], [("one.png", "Which?", ()), ("two.png", "Why?", ())]),
        ([{"images": ["one.png"], "instruction": "What?", "output": "red"}], [("one.png", "What?", ("red",))]),
        ([ROW | {"response": "red"}], [("one.png", "Which?", ())]),
        ({"v1": ROW | {"answer": "1<AND>5<OR>none"}}, [("one.png", "Which?", ("[1, 5]", "none"))]),
        (
            [{"image": "one.png", "ground_truth": '{"gt_parses": [{"question": "Who?", "answer": "Kim"}]}'}],
            [("one.png", "Who?", ("Kim",))],
        ),
    ],
    ids=["pictures and clips", "Alpaca", "an old response", "MM-Vet", "Donut's questions"],
)
def test_further_layouts(read, rows, asked):
    assert [(question.file, question.prompt, question.expected) for question in read(rows).questions] == asked


def test_phrases_under_answer_replace_one_question_for_all_rows(read):
    rows = [ROW | {"answer": phrase, "bbox": [20, 30, 150, 120]} for phrase in ("red block", "left one")]
    questions = read(rows, task="detect", label_format="xywh/pixels").questions
    assert [question.prompt for question in questions] == ["red block", "left one"]


def test_a_question_is_never_asked_without_a_picture_that_it_names(read):
    row = {"question": "<image 1> or <image 3>?", "image_1": "one.png", "image_2": None}
    complete, lacking = read([row | {"image_3": "two.png"}, row]).questions
    assert complete.prompt == "<image 1> or <image 2>?"
    assert "speaks of <image 3>" in lacking.more_files[0].problem


def test_boxes_beside_coco_columns_are_not_taken_for_corners(read):
    with pytest.raises(UserError, match="--label-format xywh/pixels or --label-format xyxy/pixels"):
        read([ROW | {"bbox": [20, 30, 150, 120], "iscrowd": 0}], task="detect")


def test_boxes_that_fit_as_corners_and_as_sizes_stop_the_batch(read):
    row = ROW | {"bbox": [20, 30, 150, 120]}
    with pytest.raises(TableError, match=r"\(20, 30, 150, 120\).*--label-format xyxy/pixels or --label-format xywh"):
        read([row], task="detect")
    assert list_expected(read([row], task="detect", label_format="xywh/pixels")) == ["[[20.0, 30.0, 170.0, 150.0]]"]


@pytest.mark.parametrize(
    ("cells", "task"),
    [
        ([{"bbox": [20, 30, 150, 120]}, {"bbox": [200, 160, 260, 200]}], "detect"),
        ([{"bbox": [0, 0, 150, 120]}], "detect"),
        ([{"bbox": [20, 30, 150, 120]}], "count"),
        ([{"boxes": [20, 30, 150, 120]}], "detect"),
        ([{"xmin": 20, "ymin": 30, "xmax": 150, "ymax": 120}], "detect"),
    ],
    ids=["a size would leave the picture", "both are one box", "only counted", "boxes", "named corners"],
)
def test_boxes_with_one_reading_are_corners(read, cells, task):
    (answer,) = list_expected(read([ROW | each for each in cells], task=task))
    assert json.loads(answer)[0][2:] == [150, 120]


def test_true_boxes_need_one_picture(read):
    with pytest.raises(UserError, match="row 1: it has true boxes or points and 2 files"):
        read([{"images": ["one.png", "two.png"], "prompt": "block", "boxes": [20, 30, 150, 120]}], task="detect")


SCREEN = {"instruction": "close", "data_type": "icon", "data_source": "ios"}


@pytest.mark.parametrize(
    "row",
    [
        SCREEN | {"img_filename": "one.png", "bbox": [32, 24, 128, 96]},
        SCREEN | {"file_name": "one.png", "image": "one.png", "bbox": [0.1, 0.1, 0.5, 0.5]},
        {"img_filename": "one.png", "instruction": "close", "bbox": [32, 24, 160, 120]}
        | {"img_size": [320, 240], "ui_type": "icon"},
    ],
    ids=["ScreenSpot", "on Hugging Face", "ScreenSpot-Pro"],
)
def test_a_benchmarks_headings_give_the_format_of_its_boxes(read, row):
    assert list_expected(read([row], task="point")) == ["[[32.0, 24.0, 160.0, 120.0]]"]


MATH = ROW | {"choices": None, "unit": None, "precision": None, "answer_type": "float", "query": None}
FOR_LETTER = "Answer with the option's letter."


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        (
            MATH | {"unit": "g", "precision": 1.0, "answer": "1.2"},
            "Which?\nGive the answer in this unit: g\nRound the answer to 1 decimal place.",
            ["1.2"],
        ),
        (MATH | {"unit": "g", "query": "Which? (Unit: g)", "answer": "3"}, "Which? (Unit: g)", ["3"]),
        (
            MATH | {"choices": ["3", "4"], "query": "Which?\n(A) 3\n(B) 4", "answer": "4"},
            f"Which?\n(A) 3\n(B) 4\n{FOR_LETTER}",
            ["B"],
        ),
        (ROW | {"unit": "Sales", "answer": "3"}, "Which?", ["3"]),
        ({"image": "one.png", "options": "['x', 'y']", "answer": "B"}, f"A. x\nB. y\n{FOR_LETTER}", ["B"]),
        (ROW | {"options": "['x', 'y']", "answer": "?"}, f"Which?\nA. x\nB. y\n{FOR_LETTER}", []),
        (ROW | {"options": "[]", "answer": "['24/7', '3.429']"}, "Which?", ["24/7", "3.429"]),
        (
            ROW | {"index": 7, "hint": "Look.", "A": "x", "B": "y", "C": None, "answer": "B", "category": "ocr"},
            f"Look.\nWhich?\nA. x\nB. y\n{FOR_LETTER}",
            ["B"],
        ),
    ],
    ids=["MathVista", "its query", "its options", "another unit", "MMMU-Pro", "MMMU's test", "MMMU's open", "MMBench"],
)
def test_a_benchmarks_question_is_asked_whole(read, row, prompt, answers):
    (question,) = read([row]).questions
    assert question.prompt == prompt
    assert list(question.expected) == answers


def test_a_letter_among_spelt_out_answers_is_an_options_text(read):
    rows = [ROW | {"choices": ["B", "A"], "answer": "A"}, ROW | {"choices": ["red", "blue"], "answer": "red"}]
    assert list_expected(read(rows)) == ["B", "A"]
    rows[1]["answer"] = "B"
    assert list_expected(read(rows)) == ["A", "B"]


def test_the_nan_that_pandas_writes_for_a_blank_is_no_option_or_hint(read):
    (question,) = read([ROW | {"hint": "nan", "A": "x", "B": "NaN", "C": "nan", "D": "nan", "answer": "B"}]).questions
    assert question.prompt == f"Which?\nA. x\nB. NaN\n{FOR_LETTER}"


def test_options_headed_from_a0_are_counted_even_if_they_are_numbers(read):
    assert list_expected(read("video,question,answer,a0,a1,a2\none,How many?,2,1,2,3")) == ["C"]
    assert list_expected(read("video,question,answer,a0,a1,a2\none,How many?,7,6,7,8")) == ["B"]


def test_a_turn_may_name_its_pictures_in_img_tags(read):
    turns = [{"from": "user", "value": "<img>one.png</img> or <img>two.png</img>?"}, {"from": "gpt", "value": "x"}]
    (question,) = read([{"conversations": turns}]).questions
    assert [file.file for file in question.files] == ["one.png", "two.png"]
    assert question.prompt == "<image 1> or <image 2>?"


def test_questions_that_are_listed_under_their_file_are_rows(read):
    questions = [{"question": f"Is it {at}?", "options": ["A. x", "B. y"], "answer": at} for at in "AB"]
    clip = {"video_id": "one", "duration": "short", "questions": questions}
    assert list_expected(read([clip, clip | {"video_id": "two"}])) == ["A", "B", "A", "B"]
    with pytest.raises(UserError, match="row 2: its questions must be a list of objects"):
        read([clip, clip | {"questions": "Why?"}])


def test_boxes_are_not_stretched_to_a_picture_of_another_shape(read):
    coco = json.loads((DATA / "tables/coco_other_size.json").read_text())
    coco["images"][0] |= {"width": 240, "height": 320}
    with pytest.raises(UserError, match=r"240x320.*320x240"):
        read(coco)


@pytest.mark.parametrize(
    ("choices", "said"),
    [
        ({"roles": {"colour": "prompt"}}, "'colour', which is no role"),
        ({"roles": {"prompt": "Frage"}}, "has no column 'Frage'"),
        ({"roles": {"prompt": "file", "file": "file"}}, "a column has one role"),
        ({"label_format": "xywh"}, "The label format is 'xywh'"),
        ({"label_format": "xywh/1"}, "no true boxes or points"),
        ({"date_order": "ymd"}, "The date order is 'ymd'"),
        ({"files": Path("nowhere")}, "nowhere is not a folder"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(read, choices, said):
    with pytest.raises(UserError, match=said):
        read("file,prompt\none.png,Who?", **choices)


def test_the_flags_reach_the_scores_and_the_repeating_command(batch):
    Path("t.csv").write_text("Scan;Frage;Antwort\na.png;Wann?;09/01/2019")
    flags = ["--map=file=Scan", "--map=prompt=Frage", "--map=expected=Antwort", "--files=in", "--date-order=dmy"]
    batch.say("January 9, 2019")
    assert batch.run(*flags, source="t.csv") == 0
    assert batch.lines()[0]["correct"] == 1
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert [flag for flag in flags if flag not in report] == []
    assert batch.run(*flags, "--date-order=mdy", source="t.csv") == 0
    assert batch.lines()[0]["correct"] == 0


def test_the_python_keywords_reach_the_table(tmp_path):
    (tmp_path / "t.csv").write_text('Scan,Ding,Rahmen\none.png,block,"9,9,0,0"')
    roles = {"file": "Scan", "prompt": "Ding", "boxes": "Rahmen"}
    choices = {"map": roles, "files": PICTURES, "label_format": "xywh/100", "date_order": "dmy"}
    with pytest.raises(UserError, match="row 2: its Rahmen has a box that ends before it begins"):
        vlmdemo.batch(tmp_path / "t.csv", out=tmp_path / "out", columns=["a/b"], task="detect", **choices)


@pytest.mark.parametrize(
    ("written", "asked"),
    [
        ("Which curve in <image 1> is steeper?", "Which curve in the image is steeper?"),
        ("What is shown in <image 1>?", "What is shown in the image?"),
        ("<image 1> shows a curve. Name it.", "The image shows a curve. Name it."),
        ("<image 1> What is this?", "What is this?"),
        ("What is this? <image 1>", "What is this?"),
        ("Name the curve <image 1>", "Name the curve"),
        ("<image>\nwhat is this?", "what is this?"),
    ],
)
def test_a_single_picture_that_is_a_word_of_its_sentence_leaves_no_gap(written, asked):
    assert place_files(written, [True]) == asked


def test_true_boxes_that_lack_a_task_say_which_task_would_use_them(read):
    question_set = read(b'file,prompt,bbox\none.png,block,"[1, 2, 30, 40]"')
    assert "To score against “bbox”, give --task detect or --task point." in " ".join(question_set.notes)


def test_a_unit_and_a_precision_go_into_the_prompt(read):
    (question,) = read(b"file,question,unit,precision,answer\none.png,How long?,cm,1,1.2").questions
    assert question.prompt == "How long?\nGive the answer in this unit: cm\nRound the answer to 1 decimal place."
