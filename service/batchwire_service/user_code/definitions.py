"""Following names through the text of the user's modules, without running any of it.

The text is the same on every machine. What a name holds may not be, such as a path made from
`__file__`, and a module that a function imports for itself may not have been imported yet.
"""

import ast
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from types import CodeType
from typing import NamedTuple

from batchwire_service.user_code import bytecode, modules


class _Statement(NamedTuple):
    """A statement that gives a module's name its value.

    Attributes:
        attribute: The class attribute that it assigns, if it is in the body of a class.
    """

    code: CodeType
    is_import: bool = False
    attribute: str | None = None


class Definitions:
    """Collects pieces of code, and the statements that define the names in them."""

    def __init__(self) -> None:
        self._found: set[str] = set()
        self._names: set[str] = set()
        self._seen: set[object] = set()
        self._pending: list[tuple[str, str, frozenset[str]]] = []

    def add(self, code: CodeType) -> None:
        names = frozenset(bytecode.names(code))
        self._found.add(bytecode.text(code))
        self._names |= names
        for name, *attributes in bytecode.globals_of(code):
            self.add_name(code.co_filename, name, attributes)
        self._add_imports(code, names, names)

    def add_name(self, path: str, name: str, attributes: Iterable[str] = ()) -> None:
        """Adds a global of the module at `path`, and its `attributes` if it is itself a module."""
        wanted = modules.key(path), name, frozenset(attributes)
        if wanted[0] in modules.texts and self._is_new(wanted):
            self._pending.append(wanted)

    def texts(self) -> set[str]:
        """The text of all that was added, and of all that it leads to."""
        held: list[_Statement] = []
        while self._pending:
            path, name, attributes = self._pending.pop()
            defined = _statements(path, modules.texts[path])
            for each in defined.get(name) or defined.get("*", []):
                if each.is_import:
                    names = {name, *each.code.co_names, *attributes}
                    self._add_imports(each.code, names, attributes)
                elif self._is_new(id(each)):
                    held.append(each)
            # A class attribute counts only once some code names it. The trainer may own the rest.
            while due := [s for s in held if s.attribute is None or s.attribute in self._names]:
                held = [each for each in held if not any(each is other for other in due)]
                for each in due:
                    self.add(each.code)
        return self._found

    def _add_imports(self, code: CodeType, names: Set[str], attributes: Set[str]) -> None:
        """Adds these names of each module that the code imports."""
        for level, imported in bytecode.imports(code):
            for path in modules.keep(imported, level, code.co_filename):
                for name in names:
                    self.add_name(path, name, attributes)

    def _is_new(self, key: object) -> bool:
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new


@functools.cache
def _statements(path: str, text: bytes) -> dict[str, list[_Statement]]:
    """A module's statements, by the names that they define."""

    def compiled(statement: ast.stmt) -> CodeType:
        return compile(ast.Module([statement], []), path, "exec", dont_inherit=True)

    found = defaultdict[str, list[_Statement]](list)
    try:
        module = _WithoutAnnotations().visit(ast.parse(text))
    except (SyntaxError, ValueError):
        # The module has not been imported, and may never be.
        return {}
    for statement in _unconditional(ast.fix_missing_locations(module).body):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in list(statement.names):
                statement.names = [alias]
                name = alias.asname or alias.name.partition(".")[0]
                found[name].append(_Statement(compiled(statement), is_import=True))
            continue
        if isinstance(statement, ast.ClassDef):
            for member in statement.body:
                own = (_Statement(compiled(member), attribute=name) for name in _assigned(member))
                found[statement.name] += own
            methods = [each for each in statement.body if not _assigned(each)]
            statement.body = methods or [ast.copy_location(ast.Pass(), statement)]
        for name in [statement.name] if hasattr(statement, "name") else _assigned(statement):
            found[name].append(_Statement(compiled(statement)))
    return found


def _unconditional(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements, with those under `if`, `try` and `with`, but none of the main program."""
    for statement in body:
        if not isinstance(statement, ast.If | ast.Try | ast.With):
            yield statement
        elif not (isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)):
            for block in [statement, *getattr(statement, "handlers", ())]:
                yield from _unconditional([*block.body, *getattr(block, "orelse", ())])


def _assigned(statement: ast.stmt) -> list[str]:
    if not isinstance(statement, ast.Assign | ast.AugAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return [node.id for each in targets for node in ast.walk(each) if isinstance(node, ast.Name)]


class _WithoutAnnotations(ast.NodeTransformer):
    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        return ast.Assign([node.target], node.value) if node.value else ast.Pass()

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)
