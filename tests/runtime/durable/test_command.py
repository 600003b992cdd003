"""`uvactor entities`, and the stored samples of each released format."""

import asyncio
import json
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.runtime.durable.support import Counter, CounterState, Store
from uvactor_servers._cli.entities import entities as entities_command

SAMPLES = Path(__file__).parent / "samples"
ARCHIVE = (SAMPLES / "archive-v1.jsonl").read_text()


async def run_command(*arguments, input=None):
    return await asyncio.to_thread(CliRunner().invoke, entities_command, list(map(str, arguments)), input)


async def check_sample_contents(store):
    async with store.open_node(Counter) as entities:
        assert [key async for key in entities.list_keys(Counter)] == ["first", "zoë\n"]
        assert await entities.get_proxy(Counter, "zoë\n").get_state() == CounterState(7, ["fired"])
        assert await entities.get_proxy(Counter, "first").add() == 4
        assert await entities.get_proxy(Counter, "first", idempotency_key="order-1").add(3) == 3
    assert await store.run_sql("SELECT key, name, shard FROM uvactor_alarms") == [
        ("only an alarm", "wake", 154)
    ]


async def test_a_store_of_format_version_1_opens_whole(tmp_path):
    await check_sample_contents(Store(str(shutil.copy(SAMPLES / "store-v1.db", tmp_path))))


async def test_an_archive_of_version_1_imports_whole_and_exports_unchanged(store):
    assert (await run_command("import", store.location, SAMPLES / "archive-v1.jsonl")).exit_code == 0
    assert (await run_command("export", store.location)).stdout == ARCHIVE
    await check_sample_contents(store)


async def test_export_and_import_move_a_store_in_use_to_postgres_and_back(
    sqlite_store, postgres_store, tmp_path
):
    async with sqlite_store.open_node(Counter) as entities:
        await asyncio.gather(
            *(entities.get_proxy(Counter, f"é{index}", "once").add(index) for index in range(700))
        )
        await asyncio.gather(
            *(entities.get_proxy(Counter, f"Z{index}").start_alarm("a", 99) for index in range(700))
        )
        assert (await run_command("export", sqlite_store.location, tmp_path / "first.jsonl")).exit_code == 0
    imported = await run_command("import", postgres_store.location, tmp_path / "first.jsonl")
    assert imported.stderr == "Imported 1400 entities.\n"
    await run_command(
        "import", tmp_path / "copy.db", input=(await run_command("export", postgres_store.location)).stdout
    )
    assert (await run_command("export", tmp_path / "copy.db")).stdout == (
        tmp_path / "first.jsonl"
    ).read_text()
    assert (
        "File exists" in (await run_command("export", tmp_path / "copy.db", tmp_path / "first.jsonl")).stderr
    )


async def test_list_and_show(store):
    await run_command("import", store.location, input=ARCHIVE)
    assert (await run_command("list", store.location)).stdout == "Counter\tfirst\nCounter\t'zoë\\n'\n"
    assert (await run_command("list", store.location, "Count")).stdout == ""
    assert (
        json.loads((await run_command("show", store.location, "Counter", "first")).stdout)["state"]["count"]
        == 3
    )
    assert (
        "nothing is stored for Counter 'b'"
        in (await run_command("show", store.location, "Counter", "b")).stderr
    )


async def test_an_archive_that_an_editor_has_saved_imports_the_same(sqlite_store):
    saved = "\ufeff" + ARCHIVE.replace("\n", " \r\n\r\n").rstrip()
    assert (await run_command("import", sqlite_store.location, input=saved.encode())).exit_code == 0
    assert (await run_command("export", sqlite_store.location)).stdout == ARCHIVE


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"entity_count":3}\n', "", "truncated"),
        ('"entity_count":3', '"entity_count":4', "line 5 of the archive: entity_count is 4, but 3"),
        ('"version":1', '"version":2', "has version 2"),
        ('"format"', '"kind"', "not an archive"),
        ('"due_at"', '"due"', "line 3 of the archive: .*unknown field `due`"),
        ('"only an alarm"', '"first"', "Counter 'first' is already stored or repeated"),
        ('"only an alarm"', '""', "line 3 of the archive: key must have"),
    ],
)
async def test_an_invalid_archive_imports_nothing(sqlite_store, old, new, message):
    async with sqlite_store.open_node(Counter):
        pass
    result = await run_command("import", sqlite_store.location, input=ARCHIVE.replace(old, new))
    assert result.exit_code == 1
    assert re.search(message, result.stderr)
    assert await sqlite_store.run_sql("SELECT * FROM uvactor_entities") == []


async def test_import_overwrites_nothing_and_refuses_a_store_in_use(store):
    async with store.open_node(Counter) as entities:
        await entities.get_proxy(Counter, "first").add()
        assert "is in use" in (await run_command("import", store.location, input=ARCHIVE)).stderr
    assert "already stored" in (await run_command("import", store.location, input=ARCHIVE)).stderr


async def test_reading_a_missing_store_creates_nothing(tmp_path):
    result = await run_command("export", tmp_path / "typo.db", tmp_path / "backup.jsonl")
    assert "typo.db' does not exist" in result.stderr
    assert list(tmp_path.iterdir()) == []
