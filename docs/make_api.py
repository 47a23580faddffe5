"""Write docs/api.md from the docstrings: ``python docs/make_api.py``.

The adapters are read as source, so that the page is the same whether or not PyTorch and ONNX are installed.
"""

import ast
import importlib.util
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import fastnorm
from fastnorm._ops.families import FAMILIES

PAGE = Path(__file__).with_name("api.md")

MODULES = {"reference": False, "torch": True, "onnx": True}  # whether to list its members

_LISTS = "Parameters", "Returns", "Raises", "Attributes"  # the sections that have entries

_INTRODUCTION = """\
# API reference

<!-- Written by `python docs/make_api.py`. Edit the docstrings, not this page. -->

The [rules for every function](rules.md) cover types, layouts, `out=` and errors. The examples assume
`import numpy as np` and `import fastnorm as fn`."""


def _alphabetical(name: str) -> tuple[str, str]:
    """Ignore case except in a tie, which a set would otherwise settle by hash."""
    return name.lower(), name


def _prose(text: str) -> str:
    return text.strip().replace("``", "`")


def _entries(text: str) -> Iterator[str]:
    """Yield a list item for each ``name : type`` line and the description indented under it."""
    for entry in re.split(r"\n(?=\S)", text.strip()):
        head, *lines = entry.splitlines()
        names, _, kind = head.partition(" : ")
        description = _prose(" ".join(line.strip() for line in lines))
        yield f"- `{names}`" + f" ({kind})" * bool(kind) + f": {description}" * bool(description)


def _docstring(text: str | None) -> Iterator[str]:
    """Yield a numpydoc docstring as blocks of Markdown."""
    summary, *sections = re.split(r"^(\w[\w ]*)\n-{3,}\n", text or "", flags=re.MULTILINE)
    yield _prose(summary)
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            yield "```pycon\n" + re.sub(r" *# doctest:.*", "", body.strip()) + "\n```"
        else:
            yield f"**{title}**"
            yield "\n".join(_entries(body)) if title in _LISTS else _prose(body)


def _heading(name: str, is_class: bool) -> str:
    """An anchor ignores case, which is all that tells `Profile` from `profile`."""
    return f"class {name}" if is_class else name


def _signature(name: str, parameters: object) -> str:
    return f"```text\n{name}{parameters}\n```"


def _public(name: str) -> Iterator[str]:
    thing = getattr(fastnorm, name)
    yield f"### {_heading(name, inspect.isclass(thing))}"
    if not inspect.isclass(thing):
        parameters = inspect.signature(thing).parameters.values()
        yield _signature(name, inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
    yield from _docstring(inspect.getdoc(thing))
    for member, method in vars(thing).items():
        if inspect.isfunction(method) and not member.startswith("_"):
            yield f"`{member}({', '.join(list(inspect.signature(method).parameters)[1:])})`:"
            yield from _docstring(inspect.getdoc(method))


def _exported(package: ast.Module, folder: Path) -> Iterator[ast.FunctionDef | ast.ClassDef]:
    """Yield the definitions that a package imports from its own files."""
    for line in package.body:
        if isinstance(line, ast.ImportFrom) and line.module.startswith("fastnorm."):
            names = {alias.name for alias in line.names}
            tree = ast.parse(
                folder.joinpath(*line.module.split(".")[2:]).with_suffix(".py").read_text(encoding="utf-8")
            )
            for node in ast.walk(tree):
                if isinstance(node, ast.arg):
                    node.annotation = None
            yield from (node for node in tree.body if getattr(node, "name", None) in names)


def _module(name: str, with_members: bool) -> Iterator[str]:
    path = Path(importlib.util.find_spec(f"fastnorm.{name}").origin)
    tree = ast.parse(path.read_text(encoding="utf-8"))
    yield f"## fastnorm.{name}"
    yield from _docstring(ast.get_docstring(tree))
    for node in sorted(_exported(tree, path.parent), key=lambda node: _alphabetical(node.name)) if with_members else ():
        yield "### " + _heading(f"fastnorm.{name}.{node.name}", isinstance(node, ast.ClassDef))
        for part in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(part, ast.FunctionDef) and part.name in (node.name, "__init__"):
                yield _signature(node.name, f"({ast.unparse(part.args).removeprefix('self, ')})")
        yield from _docstring(ast.get_docstring(node))
        for part in node.body if name == "onnx" and isinstance(node, ast.ClassDef) else ():
            if isinstance(part, ast.FunctionDef) and not part.name.startswith("_"):
                yield f"`{part.name}({', '.join(ast.unparse(part.args).split(', ')[1:])})`:"
                yield from _docstring(ast.get_docstring(part))


def _groups() -> dict[str, list[str]]:
    """Return the public names under the title of the family folder that the package imports them from."""
    groups = {title: [] for title in (*FAMILIES.values(), "Runtime")}
    for node in ast.parse(inspect.getsource(fastnorm)).body:
        if isinstance(node, ast.ImportFrom):
            folder = node.module.removeprefix("fastnorm._ops.").partition(".")[0]
            names = {alias.asname or alias.name for alias in node.names}
            groups[FAMILIES.get(folder, "Runtime")] += names & set(fastnorm.__all__)
    return {title: sorted(names, key=_alphabetical) for title, names in groups.items()}


def render() -> str:
    """Return the page."""
    groups = _groups()
    if unmatched := set(fastnorm.__all__) - {name for names in groups.values() for name in names}:
        raise ValueError(f"fastnorm.__all__ holds {sorted(unmatched)}, expected only names that it imports")
    index = groups | {"Modules": [f"fastnorm.{name}" for name in MODULES]}
    rows = [
        f"| {title} | {', '.join(f'[`{name}`](#{_anchor(name)})' for name in names)} |"
        for title, names in index.items()
    ]
    blocks = [_INTRODUCTION, "\n".join(["| Family | Names |", "|---|---|", *rows])]
    for title, names in groups.items():
        blocks += [f"## {title}", *(block for name in names for block in _public(name))]
    for name, with_members in MODULES.items():
        blocks += _module(name, with_members)
    return "\n\n".join(blocks) + "\n"


def _anchor(name: str) -> str:
    return _heading(name, inspect.isclass(vars(fastnorm).get(name))).lower().replace(".", "").replace(" ", "-")


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
