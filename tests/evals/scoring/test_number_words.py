"""English number words, read as digits."""

import random

import pytest
from num2words import num2words

from vlmdemo.evals.scoring.number_words import spell_in_digits


@pytest.mark.parametrize(
    ("words", "digits"),
    [
        ("Twenty-one cats, and TWO dogs.", "21 cats, and 2 dogs."),
        ("a thousand and one", "a 1001"),
        ("one-hundred-and-five", "105"),
        ("twenty five hundred", "2500"),
        ("one hundred and counting", "100 and counting"),
        ("two and three", "2 and 3"),
        ("between twenty and five", "between 20 and 5"),
        ("nineteen eighty four", "19 84"),
        ("ten five", "10 5"),
        ("twenty, one", "20, 1"),
        ("twenty\none", "20\n1"),
        ("zero point o five", "0.05"),
        ("a three point turn", "a 3 point turn"),
        ("two thirds", "2 thirds"),
        ("the twenty-first two", "the twenty-first 2"),
        ("thirty seconds", "30 seconds"),
    ],
)
def test_numbers_become_digits(words, digits):
    assert spell_in_digits(words) == digits


@pytest.mark.parametrize("text", ["someone", "one's", "five-year", "one-third", "hundreds of ones", "point  and", ""])
def test_other_words_stay(text):
    assert spell_in_digits(text) == text


def test_it_reads_what_num2words_writes():
    draw = random.Random(0)
    large = [draw.randrange(10 ** draw.randint(3, 15)) for _ in range(500)]
    for number in [*range(1, 130), *large]:
        assert spell_in_digits(num2words(number).replace(",", "")) == str(number)
