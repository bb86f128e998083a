"""The same program in fewer characters, spelt alike by every version of Python.

`check` shrinks the readable scripts of stored folders again, so another rule here is another
version of the compact form.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count
from string import ascii_letters

PLAIN_DECORATORS = {"property", "staticmethod", "classmethod", "contextmanager", "cache"}
SEE_LOCALS = {"locals", "vars", "dir", "eval", "exec"}
SPARE_SPACE = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|(?<!\w) | (?![\w.])""")
OWN_SCOPES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.comprehension


def last_name(node: ast.AST) -> str:
    """`b`, of both `b` and `a.b`."""
    return getattr(node, "id", "") or getattr(node, "attr", "")


def names_in(nodes: Iterable[ast.AST]) -> list[ast.Name]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name)]


def is_plain(node: ast.FunctionDef | ast.ClassDef) -> bool:
    """Whether no decorator may register it, or read its annotations."""
    return {*map(last_name, node.decorator_list)} <= PLAIN_DECORATORS


def defined_name(node: ast.stmt) -> str:
    match node:
        case ast.FunctionDef(name) | ast.ClassDef(name) if is_plain(node):
            return name
        case ast.Assign([ast.Name(name)]):
            return name
    return ""


def leave_out(tree: ast.Module, root: str) -> None:
    """The definition of `root`, and those that nothing else needs."""
    reads = {node: {n.id for n in names_in([node])} - {defined_name(node)} for node in tree.body}
    readers, unneeded = Counter(name for names in reads.values() for name in names), [root]
    for name in unneeded:
        for node in [node for node in tree.body if defined_name(node) == name]:
            tree.body.remove(node)
            readers.subtract(reads[node])
            unneeded += [each for each in reads[node] if not readers[each]]


def local_variables(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, OWN_SCOPES):
            yield from local_variables(ast.iter_child_nodes(node))


def loop_variables(nodes: list[ast.AST], names: list[ast.Name]) -> list[str]:
    """Those of `names` that occur only where a comprehension binds them."""
    bound: set[ast.Name] = set()
    for node in nodes:
        if loops := getattr(node, "generators", None):
            targets = {*local_variables(loop.target for loop in loops)}
            inside = {name for name in names_in([node]) if name.id in targets}
            bound |= inside - {*names_in([loops[0].iter])}
    elsewhere = {name.id for name in names if name not in bound}
    return [name.id for name in names if name.id not in elsewhere]


def fixed_names(node: ast.AST) -> list[str]:
    """Those that `node` spells in a place where they are not renamed."""
    match node:
        case ast.JoinedStr():
            return [name.id for name in names_in([node])]
        case ast.Global(names) | ast.Nonlocal(names):
            return names
    spelt = (getattr(node, field, None) for field in ("name", "asname", "rest"))
    names = [name.partition(".")[0] for name in spelt if isinstance(name, str)]
    return [node.arg] if isinstance(node, ast.arg) else names


def rename_locals(function: ast.FunctionDef, own: list[ast.arg]) -> None:
    """They become letters, which repeat from function to function. So do the parameters `own`."""
    nodes, names = [*ast.walk(function)], names_in(function.body)
    spelt = {name.id for name in names}
    if spelt & SEE_LOCALS or any(isinstance(node, ast.ClassDef) for node in nodes):
        return
    fixed = {name for node in nodes if node not in own for name in fixed_names(node)}
    found = *local_variables(function.body), *loop_variables(nodes, names)
    variables = dict.fromkeys([*(parameter.arg for parameter in own), *found])
    free = (letter for letter in ascii_letters if letter not in spelt | fixed)
    letters = dict(zip((name for name in variables if name not in fixed), free, strict=False))
    for name in names:
        name.id = letters.get(name.id, name.id)
    for parameter in own:
        parameter.arg = letters.get(parameter.arg, parameter.arg)


def only_called(tree: ast.Module) -> list[ast.FunctionDef]:
    """The functions at the top whose names nothing can ask for, as none is used as a value."""
    called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    values = {name.id for name in names_in([tree]) if name not in called}
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    return [f for f in functions if is_plain(f) and f.name not in values and f.name[0] != "_"]


def rename_globals(tree: ast.Module) -> None:
    """Constants in capitals, and functions that are only called, become `_` and a number."""
    nodes, names, functions = [*ast.walk(tree)], names_in([tree]), only_called(tree)
    fixed = {name for node in {*nodes} - {*functions} for name in fixed_names(node)}
    fixed |= {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    fixed |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    assigned = (node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign))
    constants = [name for name in local_variables(assigned) if name.isupper() and name[1:]]
    spelt = fixed | {name.id for name in names}
    chosen = dict.fromkeys([*constants, *(function.name for function in functions)])
    free = (short for number in count() if (short := f"_{number}") not in spelt)
    numbers = dict(zip((name for name in chosen if name not in fixed), free, strict=False))
    for name in names:
        name.id = numbers.get(name.id, name.id)
    for function in functions:
        function.name = numbers.get(function.name, function.name)


def shorten_functions(
    owner: ast.Module | ast.ClassDef, handed_on: set[tuple[type, str]], keywords: set[object]
) -> None:
    """Triton and torch's custom_op read the signature of a function that they are handed."""
    reached_as = ast.Name if isinstance(owner, ast.Module) else ast.Attribute
    for node in owner.body:
        if isinstance(node, ast.ClassDef):
            shorten_functions(node, handed_on, keywords)
        elif isinstance(node, ast.FunctionDef):
            own = [parameter for parameter in node.args.args[:1] if parameter.arg == "self"]
            is_property = "property" in map(last_name, node.decorator_list)
            if is_plain(node) and (is_property or (reached_as, node.name) not in handed_on):
                node.returns = None
                parameters = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
                for parameter in parameters:
                    parameter.annotation = None
                own = [parameter for parameter in parameters if parameter.arg not in keywords]
            rename_locals(node, own)


class Respeller(ast.NodeTransformer):
    """Drops docstrings. F-strings stay as written, as each Python would quote them its own way."""

    def __init__(self, source: bytes) -> None:
        self.lines = source.splitlines(keepends=True)
        self.f_strings: list[str] = []

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.Name:
        lines = self.lines[node.lineno - 1 : node.end_lineno]
        lines[-1] = lines[-1][: node.end_col_offset]
        text = b"".join(lines)[node.col_offset :].decode()
        if not re.search(r"\\\n|'{3}|\"{3}", text):  # no line break is inside a string
            text = re.sub(r"\n +", "\n", text)
        self.f_strings.append(f"({text})" if lines[1:] else text)
        return ast.Name(f"f\0{len(self.f_strings) - 1}\0")

    def generic_visit(self, node: ast.AST) -> ast.AST:
        blocks = [getattr(node, field, None) for field in ("body", "finalbody")]
        filled = [block for block in blocks if block and isinstance(block, list)]
        super().generic_visit(node)
        for block in filled:
            block += [ast.Pass()] * (not block)
        return node

    def text(self, tree: ast.Module) -> str:
        text = ""
        for line in filter(None, ast.unparse(self.visit(tree)).split("\n")):
            code = line.lstrip(" ")
            text += "\t" * ((len(line) - len(code)) // 4) + SPARE_SPACE.sub(r"\1", code) + "\n"
        return re.sub(r"f\0(\d+)\0", lambda found: self.f_strings[int(found[1])], text)


@cache
def shrink(source: bytes, *without: str) -> bytes:
    """No comments, docstrings or spare spaces, few annotations, and short names where it is safe.

    `without` names definitions that the result will never use.
    """
    tree = ast.parse(source)
    nodes = [*ast.walk(tree)]
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    loaded = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load))
    keywords: set[object] = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    keywords |= {node.value for node in nodes if isinstance(node, ast.Constant)}  # as in `**given`
    shorten_functions(tree, {(type(n), last_name(n)) for n in loaded if n not in called}, keywords)
    for name in without:
        leave_out(tree, name)
    rename_globals(tree)
    return Respeller(source).text(tree).encode()
