"""Transfer of propagated context variables to a process actor.

A `ContextVar` can't be pickled, so it is identified by the module attributes that refer to it.

OpenTelemetry's variable is not a module attribute, and its value contains a live span under a key that differs
between processes. That value is transferred as between services: as the headers that its propagators write.
"""

import contextvars
import logging
import pickle
import sys
from typing import cast

lazy from opentelemetry import context as tracing_context
lazy from opentelemetry import propagate as tracing_propagation

from .._core.messaging.propagation import MessageContext
from .._core.system_state import SystemState

#: The `(module, attribute)` names of one variable.
type Locations = list[tuple[str, str]]
type TraceHeaders = dict[str, str]
type ExportedValues = list[tuple[Locations, bytes] | TraceHeaders]

_logger = logging.getLogger("uvactor")


def _is_tracing_imported() -> bool:
    return "opentelemetry.context" in sys.modules


class ValueExporter:
    """Serializes the values that travel with messages, in the parent process."""

    def __init__(self, system: SystemState) -> None:
        self._system = system
        self._locations: dict[contextvars.ContextVar[object], Locations] = {}
        self._reported_variables: set[contextvars.ContextVar[object]] = set()

    def export_values(self, message_context: MessageContext) -> ExportedValues:
        """Return the values that can be transferred. Each variable whose value can't is logged once."""
        exported: ExportedValues = []
        for variable, value in message_context.values.items():
            try:
                if _is_tracing_imported() and isinstance(value, tracing_context.Context):
                    headers: TraceHeaders = {}
                    tracing_propagation.inject(headers, value)
                    exported.append(headers)
                else:
                    exported.append((self._locate_variable(variable), pickle.dumps(value)))
            except Exception as error:
                if variable not in self._reported_variables:
                    self._reported_variables.add(variable)
                    text = f"context variable {variable.name!r} can't be sent to a process actor: {error}"
                    self._system.write_log(logging.WARNING, text)
        return exported

    def _locate_variable(self, variable: contextvars.ContextVar[object]) -> Locations:
        if variable not in self._locations:
            self._locations[variable] = [
                (module_name, name)
                for module_name, module in list(sys.modules.items())
                for name, value in list(getattr(module, "__dict__", {}).items())
                if value is variable
            ]
        if not self._locations[variable]:
            raise LookupError("it is not defined at module level")
        return self._locations[variable]


class ValueImporter:
    """Deserializes the values that travel with messages, in the child process."""

    def __init__(self) -> None:
        self._reported_variables: set[contextvars.ContextVar[object]] = set()

    def import_values(self, exported: ExportedValues) -> MessageContext:
        """Return the values for the variables of this process. One that can't be unpickled is logged once.

        A variable whose module is not imported has no reader, and is skipped.
        """
        values: dict[contextvars.ContextVar[object], object] = {}
        for entry in exported:
            if isinstance(entry, dict):
                if _is_tracing_imported():
                    values[_get_tracing_variable()] = tracing_propagation.extract(entry)
            elif (variable := _find_variable(entry[0])) is not None:
                try:
                    values[variable] = pickle.loads(entry[1])
                except Exception as error:
                    if variable not in self._reported_variables:
                        self._reported_variables.add(variable)
                        _logger.warning(
                            "context variable %r can't be unpickled in a process actor: %s",
                            variable.name,
                            error,
                        )
        return MessageContext(None, values)


def _find_variable(locations: Locations) -> contextvars.ContextVar[object] | None:
    for module_name, name in locations:
        variable = getattr(sys.modules.get(module_name), "__dict__", {}).get(name)
        if isinstance(variable, contextvars.ContextVar):
            return variable
    return None


def _get_tracing_variable() -> contextvars.ContextVar[object]:
    """Return OpenTelemetry's context variable, which it exposes only through a token."""
    token = tracing_context.attach(tracing_context.get_current())
    tracing_context.detach(token)
    return cast(contextvars.ContextVar[object], token.var)
