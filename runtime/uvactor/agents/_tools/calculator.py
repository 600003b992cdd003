"""The `calculator` tool, which evaluates arithmetic by traversing the syntax tree.

A single operation on a very large integer holds the GIL, so neither a thread nor a timeout could interrupt it.
The cost is bounded instead, by limits on the length of the expression and on every intermediate value.
"""

import ast
import math
import operator
from collections.abc import Callable

from uvactor.agents._errors import ToolError

_MAX_EXPRESSION_LENGTH = 1000
_MAX_DIGITS = 4000
_MAGNITUDE_LIMIT = 10**_MAX_DIGITS

type _Number = int | float


def _compute_power(base: _Number, exponent: _Number) -> complex:
    if abs(base) > 1 and exponent * math.log10(abs(base)) > _MAX_DIGITS:
        raise OverflowError
    return base**exponent


def _compute_factorial(number: int) -> int:
    if number > _MAX_DIGITS:
        raise OverflowError
    return math.factorial(number)


def _round_number(number: _Number, digits: int | None = None) -> _Number:
    if digits and abs(digits) > _MAX_DIGITS:  # Rounding an integer computes 10 ** -digits.
        raise OverflowError
    return round(number, digits)


_OPERATORS: dict[type[ast.AST], Callable[..., complex]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _compute_power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_MATH_FUNCTION_NAMES = "sqrt exp log log2 log10 floor ceil gcd sin cos tan asin acos atan degrees radians"
_FUNCTIONS: dict[str, Callable[..., complex]] = {
    "abs": abs,
    "min": min,
    "max": max,
    "pow": _compute_power,
    "round": _round_number,
    "factorial": _compute_factorial,
    **{name: getattr(math, name) for name in _MATH_FUNCTION_NAMES.split()},
}
_CONSTANTS = {"pi": math.pi, "e": math.e}


def calculator(expression: str) -> str:
    """Evaluate an arithmetic expression in Python syntax, such as `(2 + 3) ** 2 / sqrt(pi)`."""
    if len(expression) > _MAX_EXPRESSION_LENGTH:
        raise ToolError(f"the expression is longer than {_MAX_EXPRESSION_LENGTH} characters")
    # In mathematical notation, ^ is exponentiation. Replacing it before parsing gives it that precedence.
    source = " ".join(expression.replace("^", "**").split())
    try:
        return str(_evaluate_node(ast.parse(source, mode="eval").body))
    except SyntaxError as error:
        raise ToolError(f"not an arithmetic expression: {error.msg}") from None
    except RecursionError, MemoryError:
        raise ToolError("the expression is nested too deeply") from None
    except OverflowError:
        raise ToolError(f"a value is too large: the limit is {_MAX_DIGITS} digits") from None
    except (ArithmeticError, ValueError, TypeError) as error:
        raise ToolError(str(error)) from None


def _evaluate_node(node: ast.expr) -> _Number:
    match node:
        case ast.Constant(int() | float() as constant):
            value: complex = constant
        case ast.Name(name) if name in _CONSTANTS:
            value = _CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate_node(operand))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            value = _OPERATORS[type(op)](_evaluate_node(left), _evaluate_node(right))
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            value = _FUNCTIONS[name](*map(_evaluate_node, arguments))
        case _:
            allowed = ", ".join([*_CONSTANTS, *_FUNCTIONS])
            raise ToolError(f"{ast.unparse(node)} is not allowed; use numbers, + - * / // % ** and {allowed}")
    if not isinstance(value, int | float):
        raise ToolError("the result is not a real number")
    if not abs(value) < _MAGNITUDE_LIMIT:
        raise OverflowError
    return value
