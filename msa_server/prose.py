"""General English prose that ships with the package."""

from importlib.resources import files


def prose() -> str:
    return files(__package__).joinpath("prose.txt").read_text(encoding="utf-8")
