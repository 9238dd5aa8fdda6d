"""Where a rule is sure, and where it only guesses."""

import json

import pytest

from vlmdemo.evals.scoring import objects
from vlmdemo.evals.scoring.scorer import ScoringContext, score_answer
from vlmdemo.families.marks import Mark


def describe(score):
    if score["unsure"]:
        return "unsure"
    return "right" if score["correct"] == 1 else "wrong"


@pytest.mark.parametrize(
    ("reply", "expected", "question", "verdict"),
    [
        ("The shirt is red. It has long sleeves.", "red", "What colour is the shirt?", "right"),
        ("A man in a red shirt holds a blue umbrella.", "red", "What colour is the umbrella?", "unsure"),
        ("The bus is green, not yellow.", "green", "", "right"),
        ("Blue", "red", "", "wrong"),
        ("It isn't a fox.", "fox", "", "wrong"),
        ("I doubt it is red.", "red", "", "unsure"),
        ("Couch", "sofa", "", "unsure"),
        ("", "sofa", "", "wrong"),
        ("I cannot tell.", "sofa", "", "wrong"),
        ("I cannot tell.", "unanswerable", "", "unsure"),
        ("INV-101", "INV-100", "", "wrong"),
        ("There are 3 dogs and 2 cats.", "3", "How many dogs?", "unsure"),
        ("There are 3 dogs and 2 cats.", "4", "How many dogs?", "wrong"),
        ("There are 5 dogs. So 2 are brown.", "2", "How many dogs?", "unsure"),
        ("We have 12 and lose 4. Therefore, 8 remain.", "8", "", "right"),
        ("The answer is 12 - 4 = 8.", "12", "", "wrong"),
        ("3.14", "3.1416", "", "unsure"),
        ("5000 g", "5 kg", "", "unsure"),
        ("It fell by 5.", "-5", "", "unsure"),
        ("B. It is a cat.", "B", "", "right"),
        ("The answer is A. Wait, it is B.", "A", "", "unsure"),
        ("The answer is A.\n\\boxed{B}", "B", "", "unsure"),
        ("Yes, there is a dog.", "no", "Is there a dog?", "wrong"),
        ("The door is narrower.", "no", "Is the door wider?", "right"),
        ("The door is tiny.", "no", "Is the door wider?", "unsure"),
        ("The pole is taller than the tree.", "yes", "Is the pole taller than the tree?", "right"),
        ("The tree is taller than the pole.", "yes", "Is the pole taller than the tree?", "wrong"),
        ("Teal doesn't have the lowest value.", "yes", "Does teal have the lowest value?", "wrong"),
        ("The cat is on the box.", "yes", "Is the cat in the box?", "unsure"),
        ("x < 3", "yes", "Is x > 3?", "unsure"),
        ("There is a dog on the sofa.", "no", "Is there a cat on the sofa?", "unsure"),
        ("The city is Lyon.", "Paris", "Is the city Paris or Lyon?", "wrong"),
        ("The city is Bombay.", "Mumbai", "Which city is it?", "unsure"),
        ("Anything but red", "red", "", "wrong"),
        ("The door is closed rather than open.", "open", "", "wrong"),
        ("It isn't a cat, it's a rabbit.", "cat", "", "wrong"),
        ("y=3x+2", "y = 3 x - 2", "", "wrong"),
        ("y=b+a", "y = a + b", "", "unsure"),
        (r"The formula is $\dfrac{a}{b}$.", r"\frac { a } { b }", "", "right"),
        ("[2, 1]", "[1, 2]", "Read them from left to right.", "wrong"),
        ("[2, 1]", "[1, 2]", "Which items are in the order?", "unsure"),
        ("The code is [5, 3].", "[5, 3]", "", "right"),
        ('["a", "b", "c"]', '["a", "b"]', "", "wrong"),
        ("One dog and a couple of cats.", "1", "", "unsure"),
        ("Of 8 cars, 3 are parked. So 5 are moving.", "8", "How many cars move?", "wrong"),
        ("There are 8 cars. So 5 cars are moving.", "8", "How many cars move?", "wrong"),
        ("There are 5 dogs. So 2 dogs are brown.", "5", "How many dogs?", "unsure"),
        ("三百二十", "320", "", "right"),
        ("3万5000円", "35000", "", "right"),
        ("图中一共有两只猫。", "1", "", "wrong"),
        ("Rp 45.000", "45", "", "wrong"),
        ("There are 11 shapes. Without the cubes, 8 shapes remain.", "8", "How many shapes remain?", "right"),
        ("Options D and A are correct.", "A, D", "", "right"),
        ("一万五", "15000", "", "unsure"),
        ("3만 5천 원", "35000", "", "unsure"),
        ("1,5 Mio. €", "1500000", "", "unsure"),
        ("- 15", "-15", "", "unsure"),
        ("The net is ($40.00).", "40", "", "unsure"),
        ('{"net": "12.50- EUR"}', '{"net": "-12.5"}', "", "right"),
        ('{"net": "Rs. 500/-"}', '{"net": "500"}', "", "right"),
        ('{"on": "25/03/2567"}', '{"on": "2024-03-25"}', "", "unsure"),
        ('{"on": "2024-03-05"}', '{"on": "5 मार्च 2024"}', "", "unsure"),
        ('{"on": "2024. március 5."}', '{"on": "2024-03-05T00:00:00+00:00"}', "", "right"),
        ('{"name": "Müller"}', '{"name": "Mueller"}', "", "unsure"),
        ('{"grade": "A*"}', '{"grade": "A"}', "", "wrong"),
        ("123", "[1, 2, 3]", "", "unsure"),
        ("ab", "a - b", "", "unsure"),
        ("x²+1", "x ^ { 2 } + 1", "", "right"),
        ("It is no longer open.", "open", "", "wrong"),
        ("不选A、选B", "A", "", "wrong"),
        ("令和元年5月1日", "2019-05-01", "", "right"),
        ('{"on": "二〇二四年三月五日"}', '{"on": "2024-03-05"}', "", "right"),
        ('{"on": "平成30年3月5日"}', '{"on": "2019-03-05"}', "", "wrong"),
        ('{"total": "壹佰元整"}', '{"total": "100"}', "", "unsure"),
        ('{"count": "100%"}', '{"count": "100"}', "", "unsure"),
        ("There are 3 dogs.", "3", "How many dogs?", "right"),
        ("There are 3 cats.", "3", "How many dogs?", "unsure"),
        ("There are 3 pairs of dogs.", "3", "How many dogs?", "unsure"),
        ("Two adults and one puppy.", "3", "How many dogs?", "unsure"),
        ("5 mcg", "5 mg", "What is the dose?", "unsure"),
        ("The total is 1,234.50.", "1234.50", "What is the total?", "right"),
        ("The subtotal is 1,234.50.", "1234.50", "What is the total?", "unsure"),
        ("A decrease of 5%.", "5%", "What is the change?", "unsure"),
        ("It is due on March 5, 2024.", "2024-03-05", "What is the due date?", "right"),
        ("30 days after March 5, 2024", "2024-03-05", "What is the due date?", "unsure"),
        ("Yes, the form is unsigned.", "yes", "Is it signed?", "unsure"),
        ("12", "12.000", "", "unsure"),
        ("12.000", "12.000", "", "right"),
        ('{"mail": "ab@example.com"}', '{"mail": "a.b@example.com"}', "", "wrong"),
        ('{"menu": [{"name": "tea"}]}', '{"menu": {"name": "tea"}}', "", "right"),
    ],
)
def test_a_reply(reply, expected, question, verdict):
    assert describe(score_answer(reply, [expected], ScoringContext(question))) == verdict


@pytest.mark.parametrize(
    ("reply", "verdict"), [("B. dog", "right"), ("B. cat", "unsure"), ("Option A is a decoy. It is a dog.", "unsure")]
)
def test_a_letter_and_an_options_words_must_agree(reply, verdict):
    assert describe(score_answer(reply, ["B"], ScoringContext("What is it?", options=("cat", "dog")))) == verdict


@pytest.mark.parametrize(
    ("given", "expected", "order", "verdict"),
    [
        ("09/01/2019", "2019-01-09", "dmy", "right"),
        ("01/09/2019", "2019-01-09", "dmy", "wrong"),
        ("01/09/2019", "2019-01-09", "mdy", "right"),
        ("01/09/2019", "2019-01-09", None, "unsure"),
        ("January 9, 2019", "09/01/2019", "dmy", "right"),
        ("September 1, 2019", "09/01/2019", "dmy", "wrong"),
        ("September 1, 2019", "09/01/2019", None, "unsure"),
        ("9-1-19", "09/01/2019", None, "right"),
        ("24/03/05", "2024-03-05", None, "unsure"),
    ],
)
def test_the_date_order_settles_a_date_in_a_reply_and_in_a_field(given, expected, order, verdict):
    context = ScoringContext(date_order=order)
    assert describe(score_answer(given, [expected], context)) == verdict
    assert describe(score_answer(json.dumps({"on": given}), [json.dumps({"on": expected})], context)) == verdict


@pytest.mark.parametrize(
    ("reply", "expected", "question"),
    [
        ("To be paid", "paid", ""),
        ("Paid: No", "paid", ""),
        ("A or C", "A, C", ""),
        ("It is **36**.\nSo the pattern is to multiply by 3.", "3", ""),
        ("The picture does not show the ages of the three people.", "3", "How old are the three people?"),
        ("There are 10 blocks.\n4 are red.\nThat leaves 6.", "10", "How many blocks are not red?"),
    ],
)
def test_a_value_that_is_only_mentioned_is_guessed_wrong(reply, expected, question):
    assert score_answer(reply, [expected], ScoringContext(question))["correct"] == 0


@pytest.mark.parametrize(
    ("reply", "question", "options", "verdict"),
    [
        ("The fruit at point B is a kiwi.", "Which fruit is at point B?", ("kiwi", "fig"), "wrong"),
        ("Since angle B is right, the side is 10.", "How long is the side?", ("10", "8"), "wrong"),
        ("No, it is shorter.", "Is the pole taller?", ("Yes", "No"), "right"),
        ("A: No", "Is the pole taller?", ("Yes", "No"), "unsure"),
    ],
)
def test_an_option_given_in_words(reply, question, options, verdict):
    assert describe(score_answer(reply, ["B"], ScoringContext(question, options))) == verdict


def test_an_unsure_field_is_named_and_makes_its_object_unsure():
    score = score_answer('{"city": "Zurich", "total": "9"}', ['{"city": "Zürich", "total": "8"}'])
    assert score["unsure"]
    assert [field.get("unsure", False) for field in score["field_scores"]] == [True, False]


def test_several_expected_answers_are_surely_missed_only_if_each_is():
    assert describe(score_answer("Blue", ["red", "crimson"])) == "unsure"
    assert describe(score_answer("Red", ["crimson", "red"])) == "right"


def test_each_field_of_a_long_list_is_checked_once(monkeypatch):
    checked = []
    check_field = objects.check_field
    monkeypatch.setattr(objects, "check_field", lambda *values: checked.append(values) or check_field(*values))
    items = [{"name": f"part {number}", "price": f"{number}.50"} for number in range(100)]
    given = [item | {"price": "0"} for item in items[:10]] + items[10:]
    assert score_answer(json.dumps({"items": given[::-1]}), [json.dumps({"items": items})])["correct"] == 0.95
    assert len(checked) == 200


def test_points_form_as_many_pairs_as_they_can():
    marks = [Mark("point", ((x, 0),), "", 0) for x in (110, 70)]
    assert score_answer("", ["[[100, 0], [150, 0]]"], ScoringContext(marks=marks, size=(800, 600)))["correct"] == 1


@pytest.mark.parametrize(
    ("reply", "expected", "question", "is_right", "is_sure"),
    [
        ("1 234 567,89 zł", "1234567.89", "", True, True),
        ("1'234'567,89", "1234", "", False, True),
        ("12 degrees below zero", "-12", "", True, True),
        ("12 degrees below zero", "12", "How far below zero is it?", False, False),
        ("12 degrees below freezing", "-12", "", False, False),
        ("5% lower", "-5%", "", False, False),
        ("I count 6. Sorry, 5.", "5", "", True, False),
        ("Yes, the cat is smaller.", "yes", "Is the cat bigger?", True, False),
        ("Yes, it is smaller than the dog.", "no", "Is the cat bigger?", False, False),
        ("No, the cat is bigger.", "yes", "Is the cat bigger?", False, False),
        ("No, the cat is smaller.", "no", "Is the cat bigger?", True, True),
        ("Yes, a dog and a cat.", "yes", "Is there a dog?", True, True),
        ("The light is off.", "no", "Is the light on?", True, True),
        ("No doubt the light is on.", "yes", "Is the light on?", True, False),
        ("It is false that the light is on.", "no", "Is the light on?", True, False),
        ("There is no way to tell.", "no", "Is the light on?", False, True),
        ("A is true. B is false. C is true.", "A,C", "", True, False),
        ("B is incorrect.", "B", "Which statement is incorrect?", True, False),
        ("A不对,应该选C。", "C", "", True, True),
        ('{"date": "20230214"}', '{"date": "2023-02-14"}', "", True, True),
        ('{"number": "12-345"}', '{"number": "123-45"}', "", False, False),
        ('{"result": "<5"}', '{"result": "5"}', "", False, True),
    ],
)
def test_hard_replies_are_read_or_guessed(reply, expected, question, is_right, is_sure):
    score = score_answer(reply, [expected], ScoringContext(question))
    assert (score["correct"], score["unsure"]) == (is_right, not is_sure)


def test_a_yes_that_contradicts_itself_is_unsure_among_options_too():
    context = ScoringContext("Is the cat bigger?", ["Yes", "No"])
    assert score_answer("Yes, the cat is smaller.", ["B"], context)["unsure"]


def test_other_words_are_shown_as_given():
    assert score_answer("Couch", ["sofa"])["given"] == "Couch"
