"""Compile the hot modules with mypyc. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

ROOTS = ["runtime", "servers", "bench"]
MARKER = "# Compiled by mypyc."


def find_compiled_modules() -> list[str]:
    sources = (path for root in ROOTS for path in sorted(Path(root).rglob("*.py")))
    return [str(path) for path in sources if MARKER in path.read_text(encoding="utf-8").splitlines()]


def create_extensions() -> list[Extension]:
    from mypyc.build import mypycify

    # The build sees none of the dependencies, so the strict settings in pyproject.toml can't apply.
    flags = ["--config-file=", "--ignore-missing-imports", "--follow-imports=silent"]
    os.environ["MYPYPATH"] = os.pathsep.join(ROOTS)
    # One group, so that calls between the modules are direct C calls.
    modules = mypycify(
        [*flags, *find_compiled_modules()],
        group_name="uvactor_native",
        debug_level="0",
        opt_level=os.environ.get("MYPYC_OPT_LEVEL", "3"),
    )
    for module in modules:
        # A newer compiler's warning must not cost the compiled build.
        compile_flags = [flag for flag in module.extra_compile_args if flag != "-Werror"]
        module.extra_compile_args = [
            *compile_flags,
            "-fno-plt",
        ]  # saves a jump on each call into the interpreter
    return modules


class BuildAllOrNone(build_ext):
    """If anything fails to compile, the same files run interpreted.

    Each module is a stub that loads one shared library, so a part of the set couldn't be imported.
    """

    def run(self) -> None:
        try:
            super().run()
        except (BaseError, CCompilerError, OSError) as error:
            self.warn(f"uvactor will run interpreted, as it couldn't be compiled: {error}")
            for module in self.extensions:
                Path(self.build_lib, self.get_ext_filename(module.name)).unlink(missing_ok=True)
            self.extensions = []


if os.environ.get("UVACTOR_PURE") == "1":
    # Its own directory, or extensions left by a compiled build would be packed too.
    setup(options={"build": {"build_base": "build/pure"}})
else:
    setup(ext_modules=create_extensions(), cmdclass={"build_ext": BuildAllOrNone})
