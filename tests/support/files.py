"""Makes input files, and reads them."""

import io
import zipfile
from pathlib import Path

from msa_server.files.corpus import Corpus
from msa_server.files.reading import Reading

FILES = Path(__file__).parent.parent / "data" / "files"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def saved(save):
    """What a library's `save` writes."""
    buffer = io.BytesIO()
    save(buffer)
    return buffer.getvalue()


def zipped(parts, like=None):
    """A zip of these parts, and of the other parts of the file `like`."""
    if like:
        with zipfile.ZipFile(like) as original:
            parts = {name: original.read(name) for name in original.namelist()} | parts
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def read_all(path, content=None, **reading):
    """The documents, the problems and the notices. Each of the last two is one string."""
    corpus = Corpus(path if content is None else write(path, content), Reading(**reading))
    return list(corpus), "\n".join(map(str, corpus.problems)), "\n".join(corpus.notices)


def read_one(path, content=None, **reading):
    """The text of a file that is one document, and the notices."""
    documents, problems, notices = read_all(path, content, **reading)
    assert (len(documents), problems) == (1, "")
    return documents[0].text.strip(), notices


def pdf(*pages):
    """A page for each line of text. An empty one is a scan."""
    return pdf_of(*(placed(text, 72, 500) if text else SCAN for text in pages))


# A grey picture over the whole page.
SCAN = "q 595 0 0 842 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G /F /AHx ID 80> EI Q"


def placed(text, x, y, size=11, font="F"):
    """The font B is bold."""
    return f"BT /{font} {size} Tf {x} {y} Td ({text}) Tj ET\n"


def pdf_of(*streams, page_settings=""):
    """An A4 page for each stream of drawing operators."""
    kids = " ".join(f"{5 + 2 * index} 0 R" for index in range(len(streams)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(streams)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica-Bold >>",
    ]
    for stream in streams:
        resources = f"/MediaBox [0 0 595 842] /Resources << /Font << /F 3 0 R /B 4 0 R >> >> {page_settings}"
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} /Contents {len(objects) + 2} 0 R >>")
        objects.append(f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream")
    body, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    size = len(objects) + 1
    body, start = f"{body}xref\n0 {size}\n{table}", len(body)
    return f"{body}trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{start}\n%%EOF\n".encode()
