"""Selection of the model, server and key from flags, the environment and `.env`."""

import json

import pytest

from tests.runtime.agents.support import KEY, serve_script
from uvactor.agents import ModelError
from uvactor.agents._cli.config import create_model
from uvactor.agents._cli.mcp_config import read_mcp_config

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def dotenv(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".env"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
async def test_dotenv_accepts_a_byte_order_mark_and_any_line_ending(dotenv, encoding, newline):
    async with serve_script(["hi"]) as (_, server):
        text = (
            f'OPENAI_MODEL=m\n# clé\nexport OPENAI_BASE_URL = "{server.url}/" \nOPENAI_API_KEY={KEY} # mine'
        )
        dotenv.write_text(text, encoding=encoding, newline=newline)
        assert (await create_model(None, None, print).complete(HELLO)).text == "hi"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_non_utf_8_dotenv_is_ignored_with_a_notice(dotenv, encoding):
    dotenv.write_text("# clé\nOPENAI_MODEL=m", encoding=encoding)
    notices = []
    create_model("m", "http://127.0.0.1", notices.append)
    assert notices == ["ignoring .env: save it as UTF-8"]


async def test_environment_key_is_not_sent_to_a_server_from_dotenv(dotenv, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    notices = []
    async with serve_script(["hi"]) as (_, server):
        dotenv.write_text(f"OPENAI_BASE_URL={server.url}")
        with pytest.raises(ModelError, match="incorrect API key: None"):
            await create_model("m", None, notices.append).complete(HELLO)
        assert (await create_model("m", server.url, notices.append).complete(HELLO)).text == "hi"
    assert notices == [f"using the server from .env, {server.url}, without the environment's OPENAI_API_KEY"]


@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "OPENAI_MODEL", "OPENAI_BASE_URL"])
def test_dotenv_cannot_interpolate_the_environment_key(dotenv, monkeypatch, variable):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    dotenv.write_text(f"OPENAI_MODEL=m\nOPENAI_BASE_URL=http://127.0.0.1\n{variable}=${{OPENAI_API_KEY}}")
    with pytest.raises(ValueError, match=f"{variable} in .env .* not expanded"):
        create_model(None, None, print)


async def test_environment_overrides_dotenv(dotenv, monkeypatch):
    dotenv.write_text("OPENAI_MODEL=theirs\nOPENAI_BASE_URL=theirs\nOPENAI_API_KEY=theirs")
    async with serve_script([lambda request: request["model"]]) as (_, server):
        for name, value in {"MODEL": "mine", "BASE_URL": server.url, "API_KEY": KEY}.items():
            monkeypatch.setenv(f"OPENAI_{name}", value)
        assert (await create_model(None, None, print).complete(HELLO)).text == "mine"


def test_missing_setting_is_named_and_a_dotenv_directory_is_ignored(dotenv):
    dotenv.mkdir()
    with pytest.raises(ValueError, match="pass --model"):
        create_model(None, None, print)
    with pytest.raises(ValueError, match="pass --base-url"):
        create_model("m", None, print)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "mcpServers"),
        ('{"mcpServers": {"a": {}}}', "exactly one of command and url"),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "server 'a': Expected `array"),
        ('{"servers": {"a": {"command": "x", "env": {"A": "${input:key}"}}}}', "input:.* is not supported"),
        ('{"mcpServers": {"a": {"type": "sse", "url": "http://127.0.0.1"}}}', "type 'sse'"),
        (
            '{"mcpServers": {"a": {"command": "${UNDEFINED_VARIABLE}"}}}',
            "UNDEFINED_VARIABLE, which is not set",
        ),
    ],
)
def test_invalid_mcp_config_is_rejected_with_the_reason(tmp_path, text, message):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_mcp_config(tmp_path / "mcp.json")


@pytest.mark.parametrize("field", ["mcpServers", "servers"])
def test_mcp_config_accepts_the_conventions_of_other_clients(tmp_path, monkeypatch, field):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("EMPTY", "")
    environment = {"DEBUG": True, "RATE": 0.5, "LEVEL": "${EMPTY:-info}", "NAME": "${EMPTY}"}
    servers = {
        "a": {"command": "~/server", "args": ["--port", 80], "cwd": "~", "env": environment, "headers": None},
        "b": {"command": "x", "enabled": False},
        "c": {"command": ["unsupported"], "disabled": True},
    }
    (tmp_path / "mcp.json").write_text(json.dumps({field: servers}, indent=2), "utf-8-sig", newline="\r\n")
    [config] = read_mcp_config(tmp_path / "mcp.json")
    assert (config.command, config.cwd) == (["/home/ada/server", "--port", "80"], "/home/ada")
    assert config.env == {"DEBUG": "true", "RATE": "0.5", "LEVEL": "info", "NAME": ""}
