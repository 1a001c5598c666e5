"""EPUB books, which are web pages in a zip."""

from msa_core.errors import InvalidArgument
from msa_server.files.decoding import read_text
from msa_server.files.documents import html
from msa_server.files.documents.text import Text
from msa_server.files.opening import File
from msa_server.files.package import Package, attribute, resolved


def read(file: File) -> Text:
    package = Package(file)
    contents = attribute(package.xml("META-INF/container.xml").find(".//{*}rootfile"), "full-path")
    book = package.xml(contents)
    parts = {item.get("id"): resolved(contents, attribute(item, "href")) for item in book.iter("{*}item")}
    chapters = list(dict.fromkeys(parts[entry.get("idref")] for entry in book.iter("{*}itemref")))
    if not chapters:
        raise InvalidArgument(f"{file.name} isn't a readable EPUB file: it lists no chapters")
    locked = package.xml("META-INF/encryption.xml").iter("{*}CipherReference")
    if any(resolved("", attribute(each, "URI")) in chapters for each in locked):
        raise InvalidArgument(f"{file.name} is locked by DRM")

    def text_of(part: str) -> str:
        return read_text(file.embedded(f"{file.name}, {part}", ".xhtml", package.read(part)))

    style_sheets = {part: text_of(part) for part in parts.values() if part.endswith(".css") and part in package.names}
    texts = []
    for part in chapters:
        markup = text_of(part)
        linked = "\n".join(sheet for name, sheet in style_sheets.items() if name.rpartition("/")[2] in markup)
        texts.append(html.convert(markup, file.notes, linked).text)
        file.show_progress()
    return Text("\n\n".join(filter(None, texts)), book.findtext(".//{*}title") or "")
