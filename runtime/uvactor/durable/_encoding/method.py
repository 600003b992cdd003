# Compiled by mypyc.
"""The arguments and the result of an entity's method, as MessagePack checked against its annotations."""

import hashlib
import inspect
import re
import typing
from collections.abc import Callable
from typing import Any, Final, final

import msgspec

from .annotations import check_annotation, create_encoder, has_fields
from .fields import drop_default_fields, find_unknown_field

_get_field_values: Final[Callable[[Any], tuple[object, ...]]] = msgspec.structs.astuple
_NO_ARGUMENTS: Final = msgspec.msgpack.encode(())
_TUPLE: Final[Any] = tuple
_DICT: Final[Any] = dict


def substitute_type_variables(hint: Any, substitutions: dict[object, object]) -> object:
    """Return `hint` with each type variable in `substitutions` replaced."""
    if isinstance(hint, typing.TypeVar):
        return substitutions.get(hint, hint)
    parameters = () if isinstance(hint, type) else getattr(hint, "__parameters__", ())
    return hint[tuple(substitutions.get(item, item) for item in parameters)] if parameters else hint


@final
class _Codec:
    """Encodes and decodes the values of one annotation."""

    def __init__(self, annotation: object) -> None:
        self.encode: Callable[[object], bytes] = create_encoder(annotation)
        self.decode: Callable[[bytes], object] = msgspec.msgpack.Decoder(annotation).decode

    def check_fields(self, encoded: bytes, decoded: object) -> None:
        """Raise `TypeError` if decoding dropped a field, as of an instance of a subclass."""
        if self.encode(decoded) != encoded:
            unknown = find_unknown_field(msgspec.msgpack.decode(encoded), decoded, "$")
            if unknown is not None:
                raise TypeError(f"the annotated type has no field for `{unknown}`")


@final
class Method:
    """One callable method. Its arguments travel as an array with one item per parameter."""

    def __init__(
        self, type_name: str, name: str, function: Callable[..., Any], substitutions: dict[object, object]
    ) -> None:
        self.type_name = type_name
        self.name = name
        self.qualified_name = f"{type_name}.{name}"
        self._function = function
        hints = self._resolve_hints(substitutions)
        parameters = list(inspect.signature(function).parameters.values())
        if parameters and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:
            del parameters[0]  # self
        self._parameters = parameters
        self._signature = inspect.Signature(parameters)
        self._is_positional = all(
            parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters
        )
        fields = [self._create_field(index, parameters[index], hints) for index in range(len(parameters))]
        self._arguments = _Codec(
            msgspec.defstruct("Arguments", fields, array_like=True, forbid_unknown_fields=True)
        )
        self._arguments_have_fields = any(has_fields(field[1]) for field in fields)
        self._result = _Codec(hints.get("return", Any))
        self._result_has_fields = has_fields(hints.get("return", Any))

    def _resolve_hints(self, substitutions: dict[object, object]) -> dict[str, Any]:
        try:
            hints = typing.get_type_hints(self._function, include_extras=True)
        except NameError as error:
            raise TypeError(
                f"an annotation of {self.qualified_name} can't be resolved: {error}; import it at run time"
            ) from error
        hints = {name: substitute_type_variables(hint, substitutions) for name, hint in hints.items()}
        for name, hint in hints.items():
            description = "the result" if name == "return" else f"parameter {name!r}"
            check_annotation(hint, f"{description} of {self.qualified_name}")
        return hints

    def _create_field(self, index: int, parameter: inspect.Parameter, hints: dict[str, Any]) -> Any:
        hint = hints.get(parameter.name, Any)
        if parameter.default is None:
            hint = hint | None
        if parameter.kind == parameter.VAR_POSITIONAL:
            hint = _TUPLE[hint, ...]
        elif parameter.kind == parameter.VAR_KEYWORD:
            hint = _DICT[str, hint]
        elif self._is_positional and parameter.default is not parameter.empty:
            # During a rolling restart, a caller with the previous code omits a parameter that was appended.
            return f"argument{index}", hint, msgspec.field(default_factory=lambda: parameter.default)
        return f"argument{index}", hint

    def encode_arguments(self, args: tuple[object, ...], kwargs: dict[str, object]) -> bytes:
        """Bind and encode the arguments of a call. Raises `TypeError` if they don't fit the signature."""
        try:
            if kwargs or len(args) != len(self._parameters) or not self._is_positional:
                bound = self._signature.bind(*args, **kwargs)
                bound.apply_defaults()
                args = tuple(bound.arguments.values())
            return self._arguments.encode(args) if args else _NO_ARGUMENTS
        except Exception as error:
            raise TypeError(f"invalid arguments for {self.qualified_name}: {error}") from error

    def decode_arguments(self, encoded: bytes) -> tuple[object, ...]:
        """Return one value per parameter. Raises `TypeError` if one doesn't match its annotation."""
        if not self._parameters and encoded == _NO_ARGUMENTS:
            return ()
        try:
            arguments = _get_field_values(self._arguments.decode(encoded))
            if self._arguments_have_fields:
                self._arguments.check_fields(encoded, arguments)
        except Exception as error:
            reason = re.sub(r"\$\[(\d+)\]", lambda match: self._parameters[int(match[1])].name, str(error))
            raise TypeError(f"invalid arguments for {self.qualified_name}: {reason}") from None
        return arguments

    def invoke(self, entity: object, arguments: tuple[object, ...]) -> Any:
        """Call the method on `entity` with decoded `arguments`, and return its coroutine."""
        if self._is_positional:
            return self._function(entity, *arguments)
        bound = self._signature.bind_partial()
        bound.arguments.update(zip(self._signature.parameters, arguments, strict=True))
        return self._function(entity, *bound.args, **bound.kwargs)

    def compute_fingerprint(self, arguments: tuple[object, ...]) -> str:
        """Return a hash of the method and `arguments`. It is stored, so it must survive a deployment.

        It doesn't depend on the order of dicts and sets, nor on parameters and fields that have their default.
        """
        values = {
            parameter.name: drop_default_fields(argument)
            for parameter, argument in zip(self._parameters, arguments, strict=True)
            if argument != parameter.default
        }
        encoded = msgspec.msgpack.encode((self.name, values), order="deterministic")
        return hashlib.blake2b(encoded, digest_size=16).hexdigest()

    def encode_result(self, result: object) -> bytes:
        """Encode `result`. Raises `TypeError` if it doesn't match the return annotation."""
        try:
            encoded = self._result.encode(result)
            decoded = self._result.decode(encoded)
            if self._result_has_fields:
                self._result.check_fields(encoded, decoded)
        except Exception as error:
            raise TypeError(f"invalid result of {self.qualified_name}: {error}") from error
        return encoded

    def decode_result(self, encoded: bytes) -> object:
        """Decode a result. Raises `TypeError` if it doesn't match the return annotation."""
        try:
            return self._result.decode(encoded)
        except Exception as error:
            raise TypeError(f"invalid result of {self.qualified_name}: {error}") from None
