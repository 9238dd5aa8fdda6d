"""The deciding score, rule by rule."""

import json

import pytest

from tests.support import DATA
from vlmdemo.evals.scoring.scorer import ScoringContext, score_answer
from vlmdemo.families.marks import Mark

REPORTED = [
    json.loads(line)
    for path in sorted(DATA.glob("reported/scores_*.jsonl"))
    for line in path.read_text(encoding="utf-8").splitlines()
]


@pytest.mark.parametrize("case", REPORTED, ids=lambda case: f"{case['text']} for {case['expected']}")
def test_reported_scores(case):
    text, expected = case["text"], case["expected"]
    context = ScoringContext(case.get("question", ""), case.get("options", ()))
    assert score_answer(text, [expected], context)["correct"] == case["contains"]
    if "exact" in case:
        assert score_answer(text, [expected], metric="exact")["correct"] == case["exact"]


def test_few_of_the_reported_scores_are_unsure():
    contexts = [ScoringContext(case.get("question", ""), case.get("options", ())) for case in REPORTED]
    scores = [
        score_answer(case["text"], [case["expected"]], each) for case, each in zip(REPORTED, contexts, strict=True)
    ]
    assert 0 < sum(score["unsure"] for score in scores) <= len(scores) / 4


# Expected, right replies and wrong ones. A question may follow a bar.
RULES = [
    (
        "B",
        ["b", "**B**", "B) blue", "Answer: B", "The correct option is (B).", r"\boxed{\text{B}}", "It is not A but B."],
        ["A or B", "B or C", "The answer is B or C.", "A. red\nB. blue\nC. green", "Vitamin B-12", ""],
    ),
    (
        "B",
        [
            "A is wrong. B is correct.",
            "At first the answer is A. No: the answer is B.",
            "I would choose B.",
            "I think B",
        ],
        ["The answer is B.\n\nWait. Final answer: C", "Option B is incorrect, so the answer is D."],
    ),
    ("A", ["A", "A.", "The answer is A because it is red."], ["A dog is sitting.", "The answer is a dog."]),
    (
        "no",
        ["No", "no.", "There is no dog in the image.", "Let me look. The answer is no.", "No there isn't"],
        ["Yes. There is no doubt.", "I am not sure.", "I cannot tell.", "Yes or no"],
    ),
    (
        "yes",
        ["Yes!", "True", "There is a dog in the image. | Is there a dog?"],
        ["A cat. | Is there a dog?", "No, yes-men"],
    ),
    (
        "$368.00",
        ["The total due is $368.", "368 dollars", "USD 368", "three hundred and sixty-eight", "300 + 68 = 368"],
        ["€368", "$368.50", "$3,680", "The subtotal is $368, and the total is $400.", "It is not 368.", "368 or 386"],
    ),
    (
        "3",
        [
            "There are 3 dogs and 2 cats. | How many dogs?",
            "I see 2 cats and 3 dogs. | How many dogs?",
            "There are three dogs. One is brown, and two are white.",
            "In 2019 the value was 3.",
            "1. A pug\n2. A collie\n3. A boxer\n\nSo there are 3.",
            "The one on the left has 3.",
            "Item 7 has 3 parts. | How many parts has item 7?",
        ],
        ["First I count 3. Actually, there are 4.", "3 million", "2-3", "between 3 and 5", "3rd", r"3\sqrt{2}", "13"],
    ),
    ("0", ["There are no dogs.", "None.", "zero"], ["I do not know."]),
    ("0.5", ["1/2", r"\frac{1}{2}", "50%", "½", ".5", "0,5", "5e-1"], ["5", "1/20", "-0.5"]),
    ("1500000", ["1.5 million", "$1.5M", "1,500,000", "1 500 000", "15,00,000", "1.500.000", "1.5 × 10^6"], ["1.5"]),
    ("1.5", ["1.5 million | How many, in millions?", "one point five", "1 1/2"], ["1.5 million"]),
    ("-12", ["\u221212", "minus twelve", "-$12", "$-12.00"], ["12"]),
    ("5 kg", ["5", "five kilograms"], ["5 g", "5 lb"]),
    (
        "12 MAR 2018",
        ["2018-03-12", "March 12th, 2018", "It is dated 12/03/18 at 10:15.", "12-Mar-2018", "12th of March 2018"],
        ["13 March 2018", "12 March 2019", "03/12/2018", "March 2018"],
    ),
    ("09/01/2019", ["9-1-19", "9 January 2019", "2019-01-09", "09/01/2019 8:01:11 PM"], ["01/09/2019", "09/01/2018"]),
    ("21/09/2017", ["09/21/2017", "Issued 1/9/2017 and due 21.09.2017 | When is it due?"], ["22/09/2017"]),
    (
        "no",
        ["The image shows a kitchen. There is no dog in it. | Is there a dog in the image?"],
        [
            "I can't view the image.",
            "I cannot help with that request.",
            "There is a dog with no collar. | Is there a dog?",
        ],
    ),
    ("2019", ["Sales peaked in 2019 with 450 units. | In which year did sales peak?"], []),
    ("45", ["The share rose from 40% in 2019 to 45% in 2020. | What was the share in 2020?"], []),
    (
        "368",
        [
            "The total is $368.00.\n\nBreakdown:\n- 2 x $100 = $200\n- 3 x $56 = $168 | What is the total?",
            "The total for invoice 1042 dated March 3, 2024 is $368. | What is the total?",
        ],
        [],
    ),
    ("3", ["I count 2 people on the left and 1 on the right, for a total of 3. | How many people?"], []),
    (
        "0",
        ["There are no people in the image, only 2 dogs. | How many people?"],
        ["No dogs, 2 people. | How many people?"],
    ),
    ("1", ["There is a single person in the image."], []),
    (
        "B",
        ["**B**\n\nThe others are wrong:\n- A: no whiskers\n- C: too large", "The answer is A. Wait, no, so it's B."],
        [],
    ),
    ("20°C", ["20 degrees"], ["20°F"]),
    ("US$20", ["$20"], ["HK$20"]),
    ("[2014, 2016]", ["In 2014 and 2016."], ["2014"]),
    ("Paris", ["It is in Paris, France."], ["Parisian"]),
    ("007", ["Agent 007"], ["7"]),
]


@pytest.mark.parametrize(
    ("expected", "reply", "right"),
    [(expected, reply, right) for expected, *both in RULES for right in (1, 0) for reply in both[1 - right]],
)
def test_the_final_answer_decides(expected, reply, right):
    text, _, question = reply.partition(" | ")
    assert score_answer(text, [expected], ScoringContext(question))["correct"] == right


def test_an_options_words_stand_for_its_letter():
    context = ScoringContext(options=["red", "dark red", "5 cm"])
    given = [
        score_answer(text, ["B"], context)["given"] for text in ("It is dark red.", "Red", "The length is 5.", "Blue")
    ]
    assert given == ["B", "A", "C", ""]


RECEIPT = json.dumps(
    {"vendor": "ACME", "total": "1,007.50", "items": [{"name": "tea", "n": 2}, {"name": "jam", "n": 1}]}
)
ITEMS = '"items": [{"name": "Jam", "n": "one"}, {"name": "Tea", "n": 2}]'


@pytest.mark.parametrize(
    ("text", "right", "count"),
    [
        (f'Here it is:\n```json\n{{"Total": 1007.5, "vendor": "Acme.", {ITEMS}}}\n```\nDone.', 6, 6),
        (f'{{"vendor": "ACME", "total": "1,007.60", {ITEMS}}}', 5, 6),
        (f'{{"vendor": "ACME", "total": [1007.5, 3], {ITEMS[:-1]}, {{"name": "ham", "n": 1}}]}}', 5, 8),
        ("{'vendor': 'ACME', 'total': '$1007.50', 'items': [{'name': 'te", 2, 6),
        ("**Vendor:** ACME\n- Total: 1007.50", 2, 6),
        ("| Field | Value |\n|---|---|\n| Vendor | A.C.M.E. |\n| Total | 1007.50 |", 2, 6),
        ("I cannot read it.", 0, 6),
    ],
)
def test_an_object_scores_the_share_of_its_fields(text, right, count):
    scores = score_answer(text, [RECEIPT])
    assert scores["correct"] == round(right / count, 4)
    assert scores["given"] == f"{right} of {count} right"


@pytest.mark.parametrize(
    ("places", "f1"),
    [
        ([[(0, 0), (100, 100)], [(200, 0), (300, 100)]], 1),
        ([[(0, 0), (100, 50)]], 0.6667),
        ([[(0, 0), (100, 49)]], 0),
        ([[(50, 50)], [(60, 60)], [(250, 99)], [(150, 50)]], 0.6667),
        ([], 0),
    ],
)
def test_places_score_f1(places, f1):
    marks = [Mark("box" if each[1:] else "point", tuple(each), "", 0) for each in places]
    assert (
        score_answer("", ["[[0, 0, 100, 100], [200, 0, 300, 100]]"], ScoringContext(marks=marks, size=(400, 300)))[
            "correct"
        ]
        == f1
    )


@pytest.mark.parametrize(
    ("metric", "text", "expected", "score"),
    [
        ("relaxed", "104.9", ["100"], 1),
        ("relaxed", "105.1", ["100"], 0),
        ("relaxed", "45%", ["0.45"], 1),
        ("relaxed", "It is 100", ["100"], 0),
        ("vqa", "The two.", ["2"] * 2 + ["3"] * 8, 0.6),
        ("vqa", "2", ["two"] * 4 + ["3"] * 6, 1),
        ("anls", "20418", ["20417"], 0.8),
        ("cer", "Hallo  World", ["Hello world"], 0.8182),
    ],
)
def test_a_benchmarks_own_score(metric, text, expected, score):
    assert score_answer(text, expected, metric=metric)["correct"] == score


def test_a_field_that_is_not_stated_is_no_false():
    assert [
        score_answer(f'{{"paid": {each}}}', ['{"paid": false}'])["correct"] for each in ('"not stated"', '"No"')
    ] == [0, 1]


@pytest.mark.parametrize(
    ("given", "expected", "right"),
    [
        ("not paid", "paid", 0),
        ("INV-100-7", "INV-100", 0),
        ("South Sudan", "Sudan", 0),
        ("Red, green or blue", "red", 0),
        ("Vitamin B", "B", 0),
        ("A+", "A", 0),
        ("15 l bottle", "1.5 l bottle", 0),
        (" PAID. ", "paid", 1),
        ("inv 100", "INV-100", 1),
        ("1.5 L  Bottle", "1.5 l bottle", 1),
        ("\uff21\uff23\uff2d\uff25, Ltd", "Acme Ltd.", 1),
        ("(b)", "B", 1),
    ],
)
def test_a_text_field_must_equal_its_value(given, expected, right):
    assert score_answer(json.dumps({"field": given}), [json.dumps({"field": expected})])["correct"] == right
