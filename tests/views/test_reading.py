from tests.support import tags
from vlmdemo.families.documents.structure import Block, Document, TableCell, TextSpan
from vlmdemo.views.reading import render_reading_view

KINDS = ["title", "heading", "text", "list_item", "table", "formula", "code", "caption", "picture", "page_footer"]
MARKUP = r'"><script>x()</script><img src=a.png onerror=x()> ![a](a.png) \(\href{a.png}{b}\) \(\text{<img src=a>}\)'


def render(*blocks, notes=(), **options):
    return render_reading_view(Document(blocks, notes), "page.png", (200, 400), **options)


def find(html, name):
    return [attributes for tag, attributes in tags(html) if tag == name]


def test_markup_in_any_block_stays_text():
    blocks = [Block(kind, MARKUP, rows=((TableCell(MARKUP),),)) for kind in KINDS]
    spans = [TextSpan(index, None, 3, 20) for index in range(len(blocks))]
    html = render(*blocks, notes=(MARKUP,), title=MARKUP, invented_spans=spans)
    assert not {"script", "a"} & {tag for tag, _ in tags(html)}
    assert [image["src"] for image in find(html, "img")] == ["page.png"]
    assert not [name for _, attributes in tags(html) for name in attributes if name.startswith(("on", "href"))]


def test_merged_cells_and_formulas_are_rendered():
    rows = ((TableCell("Size", 2, 1, True), TableCell(r"\(x^2\)", 1, 2)), (TableCell("1"), TableCell("2")))
    html = render(Block("table", rows=rows), Block("formula", r"\frac{a}{b}"))
    assert find(html, "th") == [{"rowspan": "2"}]
    assert find(html, "td") == [{"colspan": "2"}, {}, {}]
    assert [formula["display"] for formula in find(html, "math")] == ["inline", "block"]


def test_boxes_are_placed_by_their_share_of_the_page():
    html = render(Block("text", "a"), Block("text", "b", (20, 100, 120, 200)), lost_boxes=[(0, 0, 50, 40)])
    assert find(html, "i") == [
        {"class": "reading-lost", "style": "left:0.00%;top:0.00%;width:25.00%;height:10.00%"},
        {"data-block": "1", "style": "left:10.00%;top:25.00%;width:50.00%;height:25.00%"},
    ]


def test_overlapping_invented_spans_repeat_no_text():
    spans = [TextSpan(0, None, 2, 5), TextSpan(0, None, 4, 7), TextSpan(1, (0, 1), 0, 2)]
    html = render(
        Block("text", "a<cdefgh"), Block("table", rows=((TableCell("1"), TableCell("27")),)), invented_spans=spans
    )
    short = html.replace('<mark class="reading-invented" title="Not in the reference">', "[").replace("</mark>", "]")
    assert "a&lt;[cde][fg]h" in short
    assert "<td>1</td><td>[27]</td>" in short


def test_a_paragraph_takes_the_direction_of_most_of_its_letters():
    html = render(Block("text", "PDF هو تنسيق للمستندات"), Block("text", "שלום means peace"))
    assert [paragraph["dir"] for paragraph in find(html, "p")] == ["rtl", "ltr"]


def test_notes_wait_for_the_end_of_the_stream():
    block = Block("text", "Half a sen", is_unfinished=True)
    assert "It was cut." in render(block, notes=("It was cut.",))
    streaming = render(block, notes=("It was cut.",), is_streaming=True)
    assert "Half a sen" in streaming
    assert "It was cut." not in streaming
