"""The signatures in the docs match the source.

A signature block is a fenced block tagged `pyi`. Its first line is `# module: NAME`, and the rest is
stub code for public names of that module. An annotation may be omitted, and a default may be `...`;
everything that is written must match. The comparison uses the syntax tree of the source, because
compiled functions have no annotations at run time.
"""

import ast
import functools
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCKS = {
    f"{page.name}:{number}": textwrap.dedent(block)
    for page in PAGES
    for number, block in enumerate(re.findall(r"```pyi\n(.*?)```", page.read_text(), re.DOTALL), 1)
}
# The reference of these modules also lists every public member of every class.
CORE_MODULES = ["uvactor", "uvactor.extras", "uvactor.lowlevel", "uvactor.testing"]
FUNCTION_NODES = ast.FunctionDef | ast.AsyncFunctionDef


def get_block_module_name(block):
    header = re.match(r"# module: ([\w.]+)\n", block)
    return header and header[1]


def get_defined_name(node):
    match node:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]):
            return name
        case ast.TypeAlias(name=ast.Name(id=name)):
            return name
    return None


def flatten_conditionals(statements):
    for node in statements:
        if isinstance(node, ast.If):
            yield from flatten_conditionals(node.body + node.orelse)
        else:
            yield node


@functools.cache
def parse_module(module_name):
    path = Path(sys.modules[module_name].__file__)
    source_path = path.with_name(path.name.partition(".")[0] + ".py")
    tree = ast.parse(source_path.read_text())
    for node in ast.walk(tree):
        node.module_name = module_name  # The namespace for `evaluate_expression`.
    return list(flatten_conditionals(tree.body))


def find_module_definitions(module_name, name):
    """Return the statements that define `name` in a module, following imports."""
    module = importlib.import_module(module_name)
    statements = parse_module(module_name)
    if definitions := [node for node in statements if get_defined_name(node) == name]:
        return definitions
    for node in statements:
        for alias in node.names if isinstance(node, ast.ImportFrom) else []:
            if (alias.asname or alias.name) == name:
                source = importlib.import_module("." * node.level + (node.module or ""), module.__package__)
                return find_module_definitions(source.__name__, alias.name)
    value = getattr(module, name)
    return [] if value.__module__ == module_name else find_module_definitions(value.__module__, name)


def get_exported_names(module):
    if hasattr(module, "__all__"):
        return set(module.__all__)
    return {name for name in map(get_defined_name, parse_module(module.__name__)) if name and name[0] != "_"}


def get_class_body(cls):
    (node,) = find_module_definitions(cls.__module__, cls.__name__)
    return list(flatten_conditionals(node.body))


def find_member_definitions(cls, name):
    """Return the statements that define `name` in the first project class of the MRO that has it."""
    value = inspect.getattr_static(cls, name, None)
    if inspect.isfunction(value) and value.__qualname__.isidentifier():  # A function from `x_async.py`.
        return find_module_definitions(value.__module__, value.__name__)
    for base in cls.__mro__:
        if not base.__module__.startswith("uvactor"):
            continue
        body = get_class_body(base)
        if definitions := [node for node in body if get_defined_name(node) == name]:
            return definitions
        assignments = [
            node
            for statement in body
            for node in ast.walk(statement)
            if isinstance(node, ast.Assign | ast.AnnAssign)
            and f"self.{name}" in map(ast.unparse, getattr(node, "targets", None) or [node.target])
        ]
        if assignments:
            return assignments[:1]
    return []


def is_same_annotation(documented, actual):
    if documented is None:
        return True
    while isinstance(actual, ast.Subscript) and ast.unparse(actual.value) in ("ClassVar", "Final"):
        actual = actual.slice
    return actual is not None and ast.unparse(documented) == ast.unparse(actual)


def is_same_default(documented, actual):
    """Compare two default expressions. A constant's name in the source matches that constant's value."""
    if documented is None or actual is None:
        return documented is actual
    if ast.unparse(documented) in ("...", ast.unparse(actual)):
        return True
    if isinstance(actual, ast.Call):  # `field(default=...)`
        return any(
            item.arg == "default" and is_same_default(documented, item.value) for item in actual.keywords
        )
    return evaluate_expression(documented) == evaluate_expression(actual)


def evaluate_expression(node):
    namespace = vars(sys.modules[node.module_name]) if hasattr(node, "module_name") else {}
    try:
        return eval(ast.unparse(node), dict(namespace))
    except NameError:
        return ast.unparse(node)


def list_parameters(function):
    """Return `(kind, node, default)` for each parameter except `self` and `cls`."""
    arguments = function.args
    positional = [("positional-only", node) for node in arguments.posonlyargs]
    positional += [("positional", node) for node in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = [(kind, node, default) for (kind, node), default in zip(positional, defaults, strict=True)]
    parameters.append(("*", arguments.vararg, None))
    parameters += [
        ("keyword", *pair) for pair in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    ]
    parameters.append(("**", arguments.kwarg, None))
    return [parameter for parameter in parameters if parameter[1] and parameter[1].arg not in ("self", "cls")]


def is_same_function(documented, actual):
    if type(documented) is not type(actual) or not is_same_annotation(documented.returns, actual.returns):
        return False
    documented_parameters, actual_parameters = list_parameters(documented), list_parameters(actual)
    return len(documented_parameters) == len(actual_parameters) and all(
        (kind, node.arg) == (actual_kind, actual_node.arg)
        and is_same_annotation(node.annotation, actual_node.annotation)
        and is_same_default(default, actual_default)
        for (kind, node, default), (actual_kind, actual_node, actual_default) in zip(
            documented_parameters, actual_parameters, strict=True
        )
    )


def is_same_variable(documented, actual):
    annotation = getattr(documented, "annotation", None)
    if isinstance(actual, FUNCTION_NODES):
        is_property = any(ast.unparse(node).endswith("property") for node in actual.decorator_list)
        return is_property and is_same_annotation(annotation, actual.returns)
    if isinstance(actual, ast.ClassDef):
        return False
    # The type of an unannotated assignment is inferred, so only its name and value can be compared.
    if isinstance(actual, ast.AnnAssign) and not is_same_annotation(annotation, actual.annotation):
        return False
    return documented.value is None or is_same_default(documented.value, actual.value)


def format_definition(node):
    if isinstance(node, FUNCTION_NODES):
        prefix = "async " if isinstance(node, ast.AsyncFunctionDef) else ""
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        return f"{prefix}def {node.name}({ast.unparse(node.args)}){returns}"
    return ast.unparse(node).partition("\n")[0]


def find_definition_errors(documented, definitions):
    is_same = is_same_function if isinstance(documented, FUNCTION_NODES) else is_same_variable
    if get_defined_name(documented) is None:
        yield f"not a function, class or variable: {format_definition(documented)}"
    elif not any(is_same(documented, actual) for actual in definitions):
        actual_text = " or ".join(map(format_definition, definitions)) or "no such name"
        yield f"documented: {format_definition(documented)}\n    source: {actual_text}"


def find_class_errors(documented, cls):
    base_names = {base.__name__ for base in cls.__mro__[1:]}
    for base in documented.bases:
        if ast.unparse(base).partition("[")[0].rpartition(".")[2] not in base_names | {"TypedDict"}:
            yield f"{cls.__name__} does not derive from {ast.unparse(base)}"
    for member in documented.body:
        if not (isinstance(member, ast.Expr) and isinstance(member.value, ast.Constant)):
            yield from find_definition_errors(
                member, find_member_definitions(cls, get_defined_name(member) or "")
            )


def find_block_errors(block):
    module_name = get_block_module_name(block)
    if module_name is None:
        yield "the first line must be `# module: NAME`"
        return
    module = importlib.import_module(module_name)
    for node in ast.parse(block).body:
        name = get_defined_name(node)
        if name not in get_exported_names(module):
            yield f"not exported by {module_name}: {format_definition(node)}"
        elif not isinstance(node, ast.ClassDef):
            yield from find_definition_errors(node, find_module_definitions(module_name, name))
        elif isinstance(cls := getattr(module, name), type):
            yield from find_class_errors(node, cls)
        else:
            yield f"{name} is not a class"


def get_documented_nodes(module_name):
    blocks = [block for block in BLOCKS.values() if get_block_module_name(block) == module_name]
    return [node for block in blocks for node in ast.parse(block).body]


@pytest.mark.parametrize("location", BLOCKS)
def test_documented_signatures_match_the_source(location):
    errors = list(find_block_errors(BLOCKS[location]))
    assert not errors, "\n".join(errors)


@pytest.mark.parametrize(
    "module_name", sorted({*CORE_MODULES, *filter(None, map(get_block_module_name, BLOCKS.values()))})
)
def test_every_exported_name_has_a_signature(module_name):
    documented_names = set(map(get_defined_name, get_documented_nodes(module_name)))
    assert get_exported_names(importlib.import_module(module_name)) - documented_names == set()


@pytest.mark.parametrize("module_name", CORE_MODULES)
def test_every_public_member_has_a_signature(module_name):
    module = importlib.import_module(module_name)
    missing = set()
    for node in get_documented_nodes(module_name):
        if isinstance(node, ast.ClassDef):
            actual_names = filter(None, map(get_defined_name, get_class_body(getattr(module, node.name))))
            missing |= {f"{node.name}.{name}" for name in actual_names if not name.startswith("_")}
    for node in get_documented_nodes(module_name):
        if isinstance(node, ast.ClassDef):
            missing -= {f"{node.name}.{get_defined_name(member)}" for member in node.body}
    assert missing == set()


@pytest.mark.parametrize(
    "stub",
    [
        "def no_such_function(): ...",
        "async def run(main, *, debug=None): ...",
        "def run(main, debug=None): ...",
        "def run(coroutine, *, debug=None): ...",
        "def run(main, *, debug): ...",
        "def run(main, *, debug=True): ...",
        "def run(main, *, debug: int = None): ...",
        "def run(main, *, debug=None) -> int: ...",
        "def run(main): ...",
        "class run: ...",
        "class Deadlock(TimeoutError): ...",
        "class Restart:\n    limit: int = 4",
        "class Restart:\n    limit: str",
        "class Ref:\n    def ask(self, message, timeout=None): ...",
        "class Ref:\n    tell: int",
        "class Ref:\n    address: str",
        "import os",
    ],
)
def test_an_incorrect_signature_is_reported(stub):
    assert len(list(find_block_errors(f"# module: uvactor\n{stub}"))) == 1
