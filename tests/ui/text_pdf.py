def write_text_pdf(path, pages, is_hidden=False):
    """Write A4 pages, each a list of lines. Hidden text is not drawn, as that of an OCR layer is not."""
    font = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Count {len(pages)} /Kids [{kids}] >>"]
    for lines in pages:
        shown = " ".join(f"({line}) '" for line in lines)
        stream = f"BT /F 12 Tf {3 if is_hidden else 0} Tr 24 TL 60 700 Td {shown} ET"
        if is_hidden:  # Dashes stand for the scan's print, since words with no ink under them do not count.
            for y in range(680, 680 - 24 * len(lines), -24):
                stream += f" [1 2] 0 d 7 w 60 {y} m 500 {y} l S"
        contents = f"/Contents {len(objects) + 2} 0 R"
        objects.append(f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Resources {font} {contents} >>")
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream")
    body, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    size = len(objects) + 1
    trailer = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
    path.write_bytes(f"{body}xref\n0 {size}\n{table}{trailer}".encode("ascii"))
    return path
