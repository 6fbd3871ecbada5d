"""`site/`: the manual, the reports, the notebooks with their output, and a reference, as pages that need no network.

nbdev's own route to Quarto shows only the output that is stored in a notebook, and ours store none. So the notebooks
are run here, and Quarto is given the result.
"""

import inspect
import json
import multiprocessing
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import dialogbench as db
from scripts.executing import run_notebook
from scripts.old_reporting import JOBS, ROOT


def _entry(name: str, thing: Any, level: int) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if inspect.isfunction(thing):
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(thing).parameters.values()]
        yield f"```python\n{name}{inspect.Signature([p for p in parameters if p.name not in ('self', 'cls')])}\n```"
    yield inspect.getdoc(thing) or ""
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        if not member.startswith("_") and (inspect.isfunction(value) or isinstance(value, property)):
            yield from _entry(f"{name}.{member}", value, level + 1)


def reference() -> str:
    """Every public name, with its signature and its docstring."""
    entries = (part for name in db.__all__ for part in _entry(f"db.{name}", getattr(db, name), 2))
    return "\n\n".join(["# Reference", "After `import dialogbench as db`.", *entries]) + "\n"


def configuration(source: Path) -> dict[str, Any]:
    """Quarto's. The manual's pages come in the README's order, and maths is MathML, which needs no script."""

    def pages(pattern: str) -> list[str]:
        return sorted(path.relative_to(source).as_posix() for path in source.glob(pattern))

    listed = re.findall(r"^\| \[.*?\]\((docs/[\w-]+\.md)\)", (ROOT / "README.md").read_text("utf-8"), re.MULTILINE)
    folders = sorted(folder.name for folder in source.glob("nbs/[0-9][0-9]_*"))
    layers = [{"section": folder[3:], "contents": pages(f"nbs/{folder}/**/*.ipynb")} for folder in folders]
    sections = {"Manual": listed, "Notebooks to run": pages("nbs/*.ipynb"), "Reports": pages("reports/*.md")}
    sections["Tutorials"] = pages("nbs/tutorials/*.ipynb")
    contents = [{"section": name, "contents": own} for name, own in (sections | {"The source": layers}).items()]
    sidebar = {"contents": ["index.md", *contents, "reference.md"], "collapse-level": 1, "search": True}
    html = {"toc": True, "html-math-method": "mathml", "from": "markdown+gfm_auto_identifiers"}
    html |= {"code-overflow": "wrap", "grid": {"body-width": "1100px"}}  # lines of code have up to 120 characters
    return {
        "project": {"type": "website", "output-dir": "site", "render": pages("**/*.md") + pages("**/*.ipynb")},
        "website": {"title": "dialogbench", "sidebar": sidebar},
        "format": {"html": html},
        "execute": {"enabled": False},
    }


def without_remote_scripts(page: str) -> str:
    """Quarto gives a page that has HTML output two scripts from the network, and a line that joins them."""
    return re.sub(r"""<script [^>]*src="https?://[^>]*></script>|<script[^>]*>define\('jquery'.*?</script>""", "", page)


if __name__ == "__main__":
    if not shutil.which("quarto"):
        raise SystemExit("The site needs Quarto on the path. conda-forge has it, in the package quarto.")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder)
        for part in ("docs", "reports", "nbs"):
            shutil.copytree(ROOT / part, source / part, ignore=shutil.ignore_patterns(".*"))
        shutil.copy(ROOT / "README.md", source / "index.md")
        (source / "reference.md").write_text(reference(), "utf-8")
        with ProcessPoolExecutor(JOBS, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(run_notebook, sorted(source.glob("nbs/**/*.ipynb"))))
        (source / "_quarto.yml").write_text(json.dumps(configuration(source)))
        subprocess.run(["quarto", "render", "--quiet"], cwd=source, check=True)
        for page in source.glob("site/**/*.html"):
            page.write_text(without_remote_scripts(page.read_text("utf-8")), "utf-8")
        shutil.rmtree(ROOT / "site", ignore_errors=True)
        shutil.copytree(source / "site", ROOT / "site")
    print("To read it with search, run: python -m http.server --bind 127.0.0.1 --directory site")
