"""Everything that a user's program may call, as `tests/public_names.txt` lists it."""

import ast
import dataclasses
import importlib
import inspect
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import gymnasium

import dialogbench as db
from dialogbench.core.command import NOTEBOOKS
from dialogbench.core.moved import MOVED

ROOT = Path(__file__).parent.parent


def _signature(function: Any) -> str:
    """Without annotations, which can change without harm."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name[0] != "_"]))


def _described(name: str, thing: Any) -> Iterator[str]:
    if not isinstance(thing, type):
        yield name + (_signature(thing) if callable(thing) else "")
        return
    ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("dialogbench")]
    built = "__init__" in vars(thing) or issubclass(thing, tuple)
    yield name + (_signature(thing) if built else "") + "".join(f" < {kind.__name__}" for kind in ours[1:2])
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    for member in sorted({*vars(thing), *fields, *getattr(thing, "model_fields", ())} - {"model_config"}):
        if member[0] != "_":
            part = getattr(thing, member, None)
            yield f"{name}.{member}" + (_signature(part) if inspect.isroutine(part) and callable(part) else "")


def _assigned(source: str) -> dict[str, ast.expr]:
    assignments = [node for node in ast.parse(source).body if isinstance(node, ast.Assign)]
    return {ast.unparse(node.targets[0]): node.value for node in assignments}


def public_names() -> Iterator[str]:
    """The package's names, those that its modules export, the notebooks' parameters and Gymnasium's ids."""
    offered = [getattr(db, name) for name in db.__all__]
    for name, thing in zip(db.__all__, offered, strict=True):
        yield from _described(f"db.{name}", thing)
    released = {new: old for old, new in MOVED.items()}  # a module that has moved is listed under its first path
    paths = {".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in ROOT.glob("dialogbench/*/**/[!_]*.py")}
    for module, path in sorted((released.get(module, module), path) for module, path in paths.items()):
        for name in ast.literal_eval(_assigned(path.read_text(encoding="utf-8"))["__all__"]):
            if (thing := getattr(importlib.import_module(module), name)) not in offered:
                yield from _described(f"{module}.{name}", thing)
    for notebook in NOTEBOOKS:
        for cell in json.loads((ROOT / "nbs" / f"{notebook}.ipynb").read_bytes())["cells"]:
            if "parameters" in cell["metadata"].get("tags", ()):
                names = _assigned("".join(cell["source"]))
                yield from (f"{notebook}.ipynb -p {name}" for name in names if name[0] != "_")
    yield from sorted(name for name in gymnasium.registry if name.startswith("dialogbench/"))


def extends(line: str, earlier: str) -> bool:
    """Whether every call that an `earlier` signature took means the same under `line`."""
    (name, _, rest), (old_name, _, old_rest) = line.partition("("), earlier.partition("(")
    if name != old_name or not (rest and old_rest):
        return line == earlier
    sources = (f"def f({each}: ...".replace("<factory>", "...") for each in (rest, old_rest))
    new, old = (cast(ast.FunctionDef, ast.parse(source).body[0]).args for source in sources)

    def defaults(given: ast.arguments) -> dict[str, str | None]:
        values = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults, *given.kw_defaults]
        pairs = zip([*given.args, *given.kwonlyargs], values, strict=True)
        return {each.arg: ast.unparse(value) if value else None for each, value in pairs}

    in_order = [a.arg for a in new.args[: len(old.args)]] == [a.arg for a in old.args]
    optional = all(value or key in defaults(old) for key, value in defaults(new).items())
    open_ended = all(getattr(new, rest) or not getattr(old, rest) for rest in ("vararg", "kwarg"))
    return in_order and optional and open_ended and defaults(old).items() <= defaults(new).items()


def with_earlier(lines: Sequence[str], listed: Sequence[str]) -> list[str]:
    """No line ever leaves the list. A signature that has gained an argument stands beside the one that it extends."""
    earlier = [line for line in listed if line not in lines]
    return [each for line in lines for each in (*(old for old in earlier if extends(line, old)), line)]


if __name__ == "__main__":
    path = ROOT / "tests/public_names.txt"
    listed = path.read_text(encoding="utf-8").splitlines()
    lines = with_earlier(list(public_names()), listed)
    if lost := [line for line in listed if line not in lines]:
        raise SystemExit(f"These would no longer work as they did: {lost}")
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
