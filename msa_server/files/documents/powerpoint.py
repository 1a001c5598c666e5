"""PowerPoint decks. Speaker notes follow their slide."""

from msa_server.files.documents import office
from msa_server.files.documents.symbols import in_font
from msa_server.files.documents.text import Text, lowered, raised
from msa_server.files.opening import File
from msa_server.files.package import Element, Package, attribute

_SHARED_PARTS = ("slideLayout", "slide")


def read(file: File) -> Text:
    """anydoc doesn't say where a slide ends, so it is given a deck of each slide alone."""
    package = Package(file)
    main = package.main_part()
    links = package.relationships(main)
    [order] = package.xml(main).findall("{*}sldIdLst") or [package.xml("")]
    slides = {entry: links[attribute(entry, "id")].part for entry in order}
    own_parts = {part: _parts_of(package, part) for part in slides.values()}
    all_own_parts = set().union(*own_parts.values())

    pages = []
    for entry, part in slides.items():
        file.show_progress()
        if package.xml(part).get("show") in ("0", "false"):
            file.notes.leave_out("hidden slides")
            pages.append("")
            continue
        for comments in package.related(part, "comments"):
            file.notes.leave_out("comments", len(package.xml(comments)))
        for each in [part, *package.related(part, "notesSlide")]:
            _rewrite(package.xml(each), file)
        order[:] = [entry]
        pages.append(office.convert(package.zipped(without=all_own_parts - own_parts[part]), "pptx", file))
    return Text.of_pages(pages, package.title(), slides=True)


def _parts_of(package: Package, slide: str) -> set[str]:
    """The slide, and its notes, charts and pictures, each with its list of links."""
    parts = {slide, *(link.part for link in package.relationships(slide).values() if link.kind not in _SHARED_PARTS)}
    return parts | {"{}/_rels/{}.rels".format(*part.rpartition("/")[::2]) for part in parts}


def _rewrite(slide: Element, file: File) -> None:
    for properties in slide.findall(".//{*}cNvPr[@hidden='1']"):
        shape = properties.find("../..")
        for hidden in shape.iter("{*}t") if shape is not None else ():
            file.notes.leave_out("pieces of hidden text", bool(hidden.text))
            hidden.text = ""
    for run in slide.iter("{*}r"):
        text = run.find("{*}t")
        if text is None or not text.text:
            continue
        text.text = in_font(text.text, attribute(run.find("{*}rPr/{*}latin"), "typeface"))
        baseline = float(attribute(run.find("{*}rPr"), "baseline", "0").rstrip("%"))
        if baseline:
            text.text = raised(text.text) if baseline > 0 else lowered(text.text)
