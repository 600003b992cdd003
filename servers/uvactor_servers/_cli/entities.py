"""`uvactor entities`: list, show, export and import the contents of an entity store."""

import sys
from collections.abc import Coroutine
from typing import BinaryIO, TextIO

import click

import uvactor
from uvactor.extras import MissingExtra
lazy from uvactor.durable import admin


def _run_operation[T](operation: Coroutine[None, None, T]) -> T:
    try:
        return uvactor.run(operation)
    except (uvactor.ActorError, MissingExtra, ValueError) as error:
        raise click.ClickException(str(error)) from error


def _quote_field(text: str) -> str:
    """Return `text` in a form that can't break a line of tab-separated output or control a terminal."""
    return text if text.isprintable() and not text.startswith(("'", '"')) else repr(text)


@click.group()
def entities() -> None:
    """Read and move the data of durable entities. STORE is an SQLite file or a postgresql:// URL."""


@entities.command("list")
@click.argument("store")
@click.argument("type_name", metavar="[TYPE]", required=False)
def list_entities(store: str, type_name: str | None) -> None:
    """Print the type and key of each entity that has stored state."""

    def print_entity(type_name: str, key: str) -> None:
        sys.stdout.write(f"{_quote_field(type_name)}\t{_quote_field(key)}\n")

    _run_operation(admin.list_entities(store, type_name, print_entity))


@entities.command("show")
@click.argument("store")
@click.argument("type_name", metavar="TYPE")
@click.argument("key")
def show_entity(store: str, type_name: str, key: str) -> None:
    """Print one entity's state and alarms as JSON."""
    line = _run_operation(admin.read_entity(store, type_name, key))
    if line is None:
        raise click.ClickException(f"nothing is stored for {type_name} {key!r}")
    click.echo(line)


@entities.command("export")
@click.argument("store")
@click.argument("file", type=click.File("xb", lazy=True), default="-")
def export_store(store: str, file: BinaryIO) -> None:
    """Write a consistent snapshot as JSON Lines to a new FILE, or to standard output. The store may be in use."""
    entity_count = _run_operation(admin.export_store(store, lambda line: file.write(line)))
    click.echo(f"Exported {entity_count} entities.", err=True)


@entities.command("import")
@click.argument("store")
@click.argument("file", type=click.File(encoding="utf-8-sig"), default="-")
def import_store(store: str, file: TextIO) -> None:
    """Add the entities of an exported FILE, all or none. The store must not be in use or have any of the keys."""
    entity_count = _run_operation(admin.import_store(store, file))
    click.echo(f"Imported {entity_count} entities.", err=True)
