"""`reports/README.md`. Every figure on it is read from a table of another report, so none can drift from its source."""

import re
from itertools import groupby
from typing import NamedTuple

from scripts.old_reporting import ROOT, table

REPORTS = ROOT / "reports"


def cell(report: str, heading: str, row: str, column: str) -> str:
    """From the first table under `heading` that has `column`: the row whose cells begin with `row`."""
    text = (REPORTS / f"{report}.md").read_text(encoding="utf-8")
    lines = text[text.index(f"# {heading}") :].splitlines()
    for in_table, group in groupby(lines, lambda line: line.startswith("|")):
        header, *rows = ([part.strip() for part in line.strip("|").split("|")] for line in group)
        for cells in rows if in_table and column in header else ():
            if " | ".join([*cells, ""]).startswith(f"{row} | "):
                return cells[header.index(column)]
    raise SystemExit(f"reports/{report}.md has no row {row!r} with a column {column!r} under {heading!r}.")


class Headline(NamedTuple):
    """A result, and a floor from the same column. Each is a row's leading cells; `published` may be a column."""

    family: str
    report: str
    heading: str
    column: str
    ours: str
    floor: str
    published: str = "none is comparable"

    def row(self) -> list[str]:
        """Its line in the index."""
        ours, floor = (
            f"{row.split(' | ')[-1]}: {cell(self.report, self.heading, row, self.column)}" for row in self[4:6]
        )
        own = self.published == "published"
        published = cell(self.report, self.heading, self.ours, self.published) if own else self.published
        return [self.family, self.column, ours, floor, published, f"[{self.report}]({self.report}.md)"]


_BY_SEED, _PAIRED = "success by seed", "Learned user, learned system"
_CPU, _REINFORCED, _UNCHECKED = "The `cpu` preset", "reinforced, seed 0", "none could be checked"
HEADLINES = [
    Headline("the benchmark's full suite", "leaderboard", "The leaderboard", "score", "`pretrained`", "`nameless`"),
    Headline("agents: SmolLM2-135M, fine-tuned", "small-model", "A small language", "success", "after", "before"),
    Headline(
        "acts: `convlab2` with no mask",
        "learners",
        "Like for like",
        _BY_SEED,
        "`ppo` `reward=convlab3`",
        "`mle`",
        "published",
    ),
    Headline("acts: 30% misheard", "crossplay", "Success", "noise 0.3", "ppo, noise 0.3", "rule"),
    Headline("acts: Schema-Guided Dialogue", "sgd", "With the agenda user", _BY_SEED, "`ppo`", "random (scripted)"),
    Headline("pairs: MultiWOZ, both learned", "pairs", _PAIRED, _BY_SEED, "MADPL", "cloned pair", _UNCHECKED),
    Headline(
        "tree: German reimburse",
        "tree",
        "On the test text",
        "success, by seed",
        "German reimburse | DQN",
        "German reimburse | paper's baseline",
        "0.77, but on its training text and by another measure",
    ),
    Headline("text: Inform / Success", "text", _CPU, "`grounded`", _REINFORCED, "`dump`"),
    Headline("text: Inform / Success", "text", _CPU, "`legacy`", _REINFORCED, "`silent`", _UNCHECKED),
    Headline(
        "teams: coverage",
        "teams",
        "Scores",
        "by seed",
        "msmtc coverage | ToM2C",
        "msmtc coverage | `rule`",
        _UNCHECKED,
    ),
    Headline(
        "teams: navigation",
        "teams",
        "Scores",
        "by seed",
        "cn reward | ToM2C",
        "cn reward | `random`",
        _UNCHECKED,
    ),
]


def page() -> str:
    """The headlines, and then every report with its target."""
    listed = []
    for path in sorted(set(REPORTS.glob("*.md")) - {REPORTS / "README.md"}):
        text = path.read_text(encoding="utf-8")
        if not (found := re.match(r"# (.*)\n\n[^`\n]*(`make [\w-]+`)", text)):
            raise SystemExit(f"{path} does not say which make target writes it.")
        version = re.search(r"dialogbench (\d+\.\d+\.\d+)", text)
        listed.append([f"[{found[1]}]({path.name})", found[2], version[1] if version else "see the report"])
    parts = [
        "# Reports",
        "Written by `make report-index` from the reports below. Each of those gives its seeds, versions and hardware. "
        "A floor is a script or a clone, on the same goals. A figure is of the version that the second table gives "
        "for its report, under that version's rules and defaults.",
        table(["family", "figure", "ours", "floor", "published", "report"], [each.row() for each in HEADLINES]),
        table(["report", "from", "measured with"], listed),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    (REPORTS / "README.md").write_text(page(), encoding="utf-8")
