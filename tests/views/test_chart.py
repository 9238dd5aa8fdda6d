"""A chart's series can be told apart, with or without colour."""

from xml.etree import ElementTree

from vlmdemo.chat.conversation import MAX_COLUMNS
from vlmdemo.views.chart import Axis, Series, render_chart


def test_every_column_has_a_marker_of_its_own():
    series = [Series(str(index), line=(), marked=(index, index)) for index in range(MAX_COLUMNS)]
    chart = ElementTree.fromstring(render_chart(series, Axis("x"), Axis("y")))
    markers = [element for element in chart if element.find("{*}title") is not None]
    assert len({(marker.get("d"), marker.get("fill") == "transparent") for marker in markers}) == MAX_COLUMNS
    assert len({(marker.get("fill"), marker.get("stroke")) for marker in markers}) == MAX_COLUMNS
