"""TEDS gives the values of PubTabNet's own implementation, from which the expected ones here come."""

import pytest

from vlmdemo.evals.documents.teds import compute_teds, score_tables
from vlmdemo.families.documents.structure import TableCell


def make_rows(text):
    return tuple(tuple(map(TableCell, row.split(","))) for row in text.split(";"))


TABLE = make_rows("a,b,c;1,2,7;3,4,8;5,6,9")


@pytest.mark.parametrize(
    ("written", "score"),
    [
        ("a,b,c;1,2,7;3,4,8;5,6,9", 1),
        ("a,b;1,2;3,4;5,6", 0.75),
        ("a,b,c;1,2,7", 0.5),
        ("a,b,c,1,2,7;3,4,8;5,6,9", 0.8125),
        ("a;b;c;1;2;7", 0.25),
    ],
)
def test_known_values(written, score):
    assert compute_teds(make_rows(written), TABLE) == pytest.approx(score)
    assert compute_teds(TABLE, make_rows(written)) == pytest.approx(score)


def test_a_cell_costs_its_share_of_wrong_characters_or_all_for_a_wrong_span():
    expected = ((TableCell("1234"),),)
    assert compute_teds(((TableCell("1235", is_header=True),),), expected) == pytest.approx(1 - 0.25 / 2)
    assert compute_teds(((TableCell("1234", column_span=2),),), expected) == 0.5


def test_tables_are_paired_by_content_and_a_missing_one_scores_nothing():
    other = make_rows("x,y;p,q")
    assert score_tables([other, TABLE], [TABLE, other]) == 1
    assert score_tables([TABLE], [other, TABLE]) == 0.5
    assert score_tables([], [TABLE]) == 0
    assert score_tables([TABLE], []) is None


def test_every_row_of_a_loop_counts():
    assert compute_teds(TABLE * 1000, TABLE) == pytest.approx(0.001)
