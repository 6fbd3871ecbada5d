"""`site/`: the manual, the reports, the notebooks with their output, and a reference, as pages that need no network.

nbdev's own route to Quarto shows only the output that is stored in a notebook, and the library's store none. So
they are run here, and Quarto is given the result. The tutorials and the reports keep their own output.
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
from html import unescape
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import dialogbench as db
from scripts.executing import run_notebook
from scripts.reporting import ROOT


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
    sections = {"Manual": listed, "Notebooks to run": pages("nbs/*.ipynb"), "Tutorials": pages("nbs/tutorials/*.ipynb")}
    sections["Reports"] = ["reports/README.md", *pages("reports/*.ipynb")]
    contents = [{"section": name, "contents": own} for name, own in (sections | {"The source": layers}).items()]
    sidebar = {"contents": ["index.md", *contents, "reference.md", "CHANGELOG.md"], "collapse-level": 1, "search": True}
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


def broken_links(site: Path) -> Iterator[str]:
    """Each link or picture within the site whose file or anchor is missing."""
    pages = {page.resolve(): page.read_text("utf-8") for page in site.glob("**/*.html")}
    for page, text in pages.items():
        for link in set(re.findall(r'<(?:a|img) [^>]*?(?:href|src)="([^"]+)"', text)):
            parts = urlsplit(unescape(link))
            target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
            anchored = not parts.fragment or f'id="{unquote(parts.fragment)}"' in pages.get(target, "")
            if not parts.scheme and not (target.exists() and anchored):
                yield f"{page.relative_to(site.resolve())}: {link}"


if __name__ == "__main__":
    if not shutil.which("quarto"):
        raise SystemExit("The site needs Quarto on the path. conda-forge has it, in the package quarto.")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder)
        for part in ("docs", "reports", "nbs"):
            shutil.copytree(ROOT / part, source / part, ignore=shutil.ignore_patterns(".*"))
        shutil.copy(ROOT / "README.md", source / "index.md")
        shutil.copy(ROOT / "CHANGELOG.md", source)
        (source / "reference.md").write_text(reference(), "utf-8")
        notebooks = [path for path in sorted(source.glob("nbs/**/*.ipynb")) if path.parent.name != "tutorials"]
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            list(pool.map(run_notebook, notebooks))
        (source / "_quarto.yml").write_text(json.dumps(configuration(source)))
        subprocess.run(["quarto", "render", "--quiet"], cwd=source, check=True)
        for page in source.glob("site/**/*.html"):
            page.write_text(without_remote_scripts(page.read_text("utf-8")), "utf-8")
        shutil.rmtree(ROOT / "site", ignore_errors=True)
        shutil.copytree(source / "site", ROOT / "site")
    if broken := sorted(broken_links(ROOT / "site")):
        raise SystemExit("\n".join(["These links are broken:", *broken]))
    print("To read it with search, run: python -m http.server --bind 127.0.0.1 --directory site")
