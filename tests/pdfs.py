"""Write small PDFs whose text stands at known places."""

from vlmdemo.media import open_media

SCAN = "q 612 0 0 792 0 0 cm BI /W 200 /H 200 /BPC 8 /CS /G /F /AHx ID " + "00ff" * 20_000 + "> EI Q "


def show(text, x, y, size=10, mode=0):
    """Return the operators that draw a line of text, measured in points from the bottom left of the page."""
    escaped = text.replace("(", r"\(").replace(")", r"\)")
    return f"BT /F1 {size} Tf {mode} Tr {x} {y} Td ({escaped}) Tj ET "


def show_lines(lines, x=72, y=650, mode=0):
    return "".join(show(line, x, y - 12 * index, mode=mode) for index, line in enumerate(lines))


def _stream(content):
    return f"<< /Length {len(content)} >>\nstream\n{content}\nendstream"


def make_page(path, content, page_entries="", characters=None):
    """Write a PDF of one page, and open it. `characters` says what the text layer has for each letter that is drawn."""
    pairs = [f"<{ord(code):02x}> <{text.encode('utf-16-be').hex()}>" for code, text in (characters or {}).items()]
    character_map = f"begincmap {len(pairs)} beginbfchar {' '.join(pairs)} endbfchar endcmap"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R /AcroForm << /Fields [] /DR << /Font << /F1 5 0 R >> >> >> >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources << /Font << /F1 5 0 R >> >> "
        f"/Contents 4 0 R {page_entries} >>",
        _stream(content),
        f"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica {'/ToUnicode 6 0 R' if characters else ''} >>",
        _stream(character_map),
    ]
    text = "%PDF-1.7\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    text += f"{table}trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(text)}\n%%EOF\n"
    path.write_bytes(text.encode("latin-1"))
    (page,) = open_media(path)
    return page
