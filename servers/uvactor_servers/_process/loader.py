"""Imports what the command line names: the application and the event loop factory."""

import asyncio
import importlib
import inspect
import os
from annotationlib import Format
from collections.abc import Callable
from typing import cast

from .._app.app import App
from .._app.request import Request
from .._app.response import Response
from .._asgi.types import ASGIApp
from .._errors import StartupError
from .config import Config
from .environment import add_app_dir_to_path

type LoopFactory = Callable[[], asyncio.AbstractEventLoop]

_LOOP_FACTORIES = {
    "auto": "uvloop:new_event_loop",
    "uvloop": "uvloop:new_event_loop",
    "asyncio": "asyncio:SelectorEventLoop",
    "none": "asyncio:new_event_loop",
    "zuvloop": "zuvloop:new_event_loop",
}

_default_app = App()


@_default_app.get("/")
def _get_index(request: Request) -> Response:
    return Response()


def import_app(config: Config) -> object:
    """Import and return the object that MODULE:APP names, or the default application.

    Raises `StartupError` if there is no such object. An exception from the module's own code propagates.
    """
    if config.app is None:
        return _default_app
    if not _is_import_string(config.app):
        raise StartupError(
            f"the application must have the form MODULE:APP, such as main:app, not {config.app!r}"
        )
    return _import_object(config.app, config)


def import_loop_factory(config: Config) -> LoopFactory:
    """Import and return the function that creates the event loop of `config.loop`."""
    import_string = _LOOP_FACTORIES.get(config.loop.lower(), config.loop)
    if not _is_import_string(import_string):
        raise StartupError(f"--loop must be uvloop, asyncio, zuvloop or MODULE:FACTORY, not {config.loop!r}")
    factory = _import_object(import_string, config)
    if not _accepts_arguments(factory, 0):
        raise StartupError(f"--loop {config.loop} must be a function without required arguments")
    return cast(LoopFactory, factory)


def create_app(imported: object, config: Config) -> App | ASGIApp:
    """Return the application: `imported`, or its result with `--factory`. Raises `StartupError` if it is none."""
    app, description = imported, config.app
    if config.factory:
        if not _accepts_arguments(imported, 0) or inspect.iscoroutinefunction(imported):
            raise StartupError(
                f"with --factory, {config.app} must be a `def` function without required arguments"
            )
        app, description = cast(Callable[[], object], imported)(), f"the result of {config.app}"
    if isinstance(app, App):
        return app
    if _accepts_arguments(app, 3):
        return cast(ASGIApp, app)
    if _accepts_arguments(app, 0):
        raise StartupError(f"{description} is not an application; if it returns one, add --factory")
    if _accepts_arguments(app, 2):
        raise StartupError(
            f"{description} is a WSGI application; wrap it in asgiref.wsgi.WsgiToAsgi, "
            "or use the framework's ASGI entry point, such as Django's asgi.py"
        )
    raise StartupError(f"{description} is neither an App nor an ASGI 3 application")


def _is_import_string(text: str) -> bool:
    module_name, _, attribute_path = text.partition(":")
    return bool(attribute_path) and "" not in module_name.split(".")


def _import_object(import_string: str, config: Config) -> object:
    module_name, _, attribute_path = import_string.partition(":")
    add_app_dir_to_path(config)
    try:
        target: object = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        dotted_name = module_name.removesuffix(".py").replace("/", ".")
        hint = f"; try {dotted_name}:{attribute_path}" if dotted_name != module_name else ""
        directory = os.path.abspath(config.app_dir)
        raise StartupError(
            f"no module {module_name!r} in {directory} or the installed packages{hint}"
        ) from error
    for name in attribute_path.split("."):
        try:
            target = getattr(target, name)
        except AttributeError as error:
            hint = "; to call a function, remove the () and add --factory" if name.endswith(")") else ""
            raise StartupError(f"module {module_name!r} has no attribute {attribute_path!r}{hint}") from error
    return target


def _accepts_arguments(function: object, argument_count: int) -> bool:
    """Return whether `function` can be called with `argument_count` positional arguments."""
    if not callable(function):
        return False
    try:
        # Annotations are not evaluated, as they may use names that exist only under TYPE_CHECKING.
        signature = inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
    except Exception:
        return True  # a compiled function without a signature, or an annotation that has no string form
    try:
        signature.bind(*range(argument_count))
    except TypeError:
        return False
    return True
