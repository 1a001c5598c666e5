"""Lets a command be a coroutine, and take its flags in groups."""

import asyncio
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

import typer

from msa_core.errors import InvalidArgument


def command(function: Callable[..., Any]) -> Callable[..., None]:
    """Each parameter that is a dataclass stands for that class's fields, which may be groups in turn."""

    @functools.wraps(function)
    def call(**values: Any) -> None:
        for value in values.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, str) and item != item.encode(errors="replace").decode():
                    raise InvalidArgument(f"the argument {item!a} isn't valid UTF-8")
        result = function(**_arguments(function, values))
        if inspect.iscoroutine(result):
            asyncio.run(result)

    parameters = _parameters(function)
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call


def flag(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, **settings)


def _parameters(target: Callable[..., Any]) -> list[inspect.Parameter]:
    hints, found = get_type_hints(target, include_extras=True), []
    for name, parameter in inspect.signature(target).parameters.items():
        if _is_group(hints[name]):
            found += _parameters(hints[name])
        else:
            found.append(parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints[name]))
    return found


def _arguments(target: Callable[..., Any], values: dict[str, Any]) -> dict[str, Any]:
    hints = get_type_hints(target, include_extras=True)
    return {
        name: hints[name](**_arguments(hints[name], values)) if _is_group(hints[name]) else values[name]
        for name in inspect.signature(target).parameters
    }


def _is_group(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)
