"""A zip of XML parts, as Office, OpenDocument and EPUB files are."""

import io
import posixpath
import zipfile
from collections.abc import Collection
from typing import IO, NamedTuple, TypeAlias
from urllib.parse import unquote

from lxml import etree

from msa_core.errors import InvalidArgument
from msa_server.files.kinds import COMPOUND_FILE, HTML
from msa_server.files.opening import File
from msa_server.limits import UNPACKED_MARKUP_BYTES, require_unpacked

Element: TypeAlias = etree._Element

_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
_MARKUP_SUFFIXES = (".xml", ".rels", "mimetype")
# anydoc reads no more.
_MOST_ELEMENTS = 2_000_000


class Relationship(NamedTuple):
    # The last word of its type, such as "header".
    kind: str
    part: str


class Package:
    def __init__(self, file: File) -> None:
        if file.head(4) == COMPOUND_FILE:
            raise InvalidArgument(f"{file.name} is locked with a password, or is in an older format than its name says")
        self._name = file.name
        packed = file.size()
        self._zip = zipfile.ZipFile(file.data)
        # A part that unpacks to more than it declares fails its checksum there.
        require_unpacked(file.name, sum(part.file_size for part in self._zip.infolist()), packed)
        markup = (part for part in self._zip.infolist() if part.filename.endswith((*_MARKUP_SUFFIXES, *HTML)))
        require_unpacked(file.name, sum(part.file_size for part in markup), packed, UNPACKED_MARKUP_BYTES)
        self.names = set(self._zip.namelist())
        self._parsed: dict[str, Element] = {}
        manifest = "META-INF/manifest.xml"
        if manifest in self.names and b"encryption-data" in self.read(manifest):
            raise InvalidArgument(f"{file.name} is locked with a password")

    def read(self, part: str) -> bytes:
        return self._zip.read(part)

    def open(self, part: str) -> IO[bytes]:
        return self._zip.open(part)

    def xml(self, part: str) -> Element:
        """Changes to it show in `zipped`. A part that isn't there is an empty element."""
        if part not in self.names:
            return etree.Element("missing")
        if part not in self._parsed:
            self._count_elements(part)
            self._parsed[part] = etree.fromstring(self.read(part), _PARSER)
        return self._parsed[part]

    def relationships(self, part: str) -> dict[str, Relationship]:
        """An Office part's links to other parts, by id. The part "" is the package itself."""
        folder, name = posixpath.split(part)
        return {
            link.get("Id", ""): Relationship(
                link.get("Type", "").rpartition("/")[2], resolved(part, link.get("Target", ""))
            )
            for link in self.xml(posixpath.join(folder, "_rels", f"{name}.rels"))
            if link.get("TargetMode") != "External"
        }

    def related(self, part: str, *kinds: str) -> list[str]:
        return [link.part for link in self.relationships(part).values() if link.kind in kinds]

    def main_part(self) -> str:
        parts = self.related("", "officeDocument")
        if not parts:
            raise ValueError("it is a zip, but holds no Office document")
        return parts[0]

    def title(self) -> str:
        """The title among an Office or an OpenDocument file's properties."""
        properties = [self.xml("docProps/core.xml"), self.xml("meta.xml")]
        return "".join(part.findtext(".//{*}title") or "" for part in properties)

    def zipped(self, without: Collection[str] = ()) -> bytes:
        """The package as it now is. Pictures and other media are emptied, since only their places count."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as copy:
            for part in sorted(self.names.difference(without)):
                if part in self._parsed:
                    copy.writestr(part, etree.tostring(self._parsed[part], encoding="utf-8"))
                else:
                    copy.writestr(part, self.read(part) if part.endswith(_MARKUP_SUFFIXES) else b"")
        return packed.getvalue()

    def _count_elements(self, part: str) -> None:
        """Before a tree is built of it, which takes some 130 bytes for each."""
        elements = 0
        with self.open(part) as markup:
            while block := markup.read(1 << 20):
                elements += block.count(b"<") - block.count(b"</")
                if elements > _MOST_ELEMENTS:
                    raise InvalidArgument(
                        f"{self._name} is too large to read: its {part} has more than {_MOST_ELEMENTS:,} XML elements"
                    )


def resolved(part: str, link: str) -> str:
    """The part that a link within `part` leads to."""
    return posixpath.normpath(posixpath.join("/", posixpath.dirname(part), unquote(link))).lstrip("/")


def attribute(element: Element | None, name: str, default: str = "") -> str:
    """In whichever namespace. One without any comes last, since `id` and `r:id` may stand together."""
    if element is None:
        return default
    qualified = (value for key, value in element.items() if str(key).endswith(f"}}{name}"))
    return str(next(qualified, element.get(name, default)))


def remove(element: Element) -> None:
    """Keeps the text that follows it."""
    parent = element.getparent()
    previous = element.getprevious()
    assert parent is not None
    if element.tail and previous is not None:
        previous.tail = (previous.tail or "") + element.tail
    elif element.tail:
        parent.text = (parent.text or "") + element.tail
    parent.remove(element)


def text_of(element: Element) -> str:
    return "".join(map(str, element.itertext()))
