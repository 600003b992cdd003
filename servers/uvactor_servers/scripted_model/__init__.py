"""A Chat Completions server that replies from a script, for testing agents. It runs no model."""

from uvactor_servers.scripted_model._script import Call, Reply
from uvactor_servers.scripted_model._server import Script, ScriptedModel, scripted_model

__all__ = ["Call", "Reply", "Script", "ScriptedModel", "scripted_model"]
