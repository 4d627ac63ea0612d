"""Rewrite each measured figure in the README and the docs from its file in docs/results/.

Usage: python -m scripts.update_figures

A figure is a link to a results file, whose fragment names a metric or a claim. The link's text sets the format:

    [0.00](results/NAME.json#METRIC)          the mean over seeds, with that many decimals; `0%` gives a percentage
    [0.00 (0.00)](results/NAME.json#METRIC)   also the range over seeds, `0.66 (0.61 to 0.70)`, or, for a single seed,
                                              its 95% interval, `0.66 [0.48, 0.77]`
    [holds](results/NAME.json#claim:WORDS)    the verdicts of the one claim that has those words, joined by hyphens
    [0.0](results/speed.json#KEY)             the ratio of one benchmark row

The tables of docs/speed.md follow comments such as `<!-- speed table: cases -->`.
"""

import json
import re
import statistics
from collections import Counter
from pathlib import Path

from kit import store
from scripts import speed_results
from scripts.repository import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIGURE = re.compile(
    r"\[(?P<text>(?:[^\[\]]|\[[^\[\]]*\])*)\]\((?P<path>[\w/]*results/[\w-]+\.json)#(?P<key>[^()\s]+)\)"
)
_SPEED_TABLE = re.compile(r"(?m)^(?P<marker><!-- speed table: (?P<name>\w+) -->\n\n)(?:\|.*\n)*")
_FORMAT = re.compile(r"[−-]?[\d,]+(?:\.(?P<decimals>\d+))?(?P<percent>%)?(?P<spread> [(\[].*)?")


def format_metric(runs: list[store.JSONObject], metric: str, template: str) -> str:
    """Return the metric's figure over `runs`, in the format of `template`."""
    if not (style := _FORMAT.fullmatch(template)):
        raise ValueError(f"The text {template!r} of metric {metric!r} must look like 0.00, 0% or 0.00 (0.00).")
    values = [run["metrics"].get(metric) for run in runs]
    if None in values:
        raise ValueError(f"Metric {metric!r} is absent or undefined in a run; choose from {list(runs[0]['metrics'])}.")

    def format_value(value: float) -> str:
        number = value * 100 if style["percent"] else value
        separator = "," if abs(number) >= 10_000 else ""  # a year has none
        return f"{number:z{separator}.{len(style['decimals'] or '')}f}{style['percent'] or ''}".replace("-", "−")

    mean = format_value(statistics.fmean(values))
    if not style["spread"]:
        return mean
    if len(runs) > 1:
        return f"{mean} ({format_value(min(values))} to {format_value(max(values))})"
    if f"{metric}_low" not in runs[0]["metrics"]:
        raise ValueError(f"Metric {metric!r} has one seed and no interval, so its text must be a single number.")
    low, high = (runs[0]["metrics"][f"{metric}_{bound}"] for bound in ("low", "high"))
    return f"{mean} [{'−∞' if low is None else format_value(low)}, {'∞' if high is None else format_value(high)}]"


def format_verdicts(runs: list[store.JSONObject], words: str) -> str:
    """Return the verdict of the claim that contains `words`, or with several runs the count of each verdict."""
    counts: Counter[str] = Counter()
    for run in runs:
        statements = [text for text in run["claims"] if words.lower() in re.sub(r"\W+", "-", text.lower())]
        if len(statements) != 1:
            raise ValueError(f"{len(statements)} claims contain {words!r}; the claims are {list(run['claims'])}.")
        counts[run["claims"][statements[0]]] += 1
    if len(runs) == 1:
        return next(iter(counts))
    return ", ".join(f"{verdict} in {count}" for verdict, count in counts.most_common()) + f" of {len(runs)} seeds"


def render_figures(markdown: str, directory: Path) -> str:
    """Return `markdown`, whose links are relative to `directory`, with the text of every figure rewritten."""

    def render_link(link: re.Match[str]) -> str:
        path, key = directory / link["path"], link["key"]
        results = json.loads(path.read_bytes())
        if path.name == speed_results.SPEED_PATH.name:
            text = format_metric(
                [{"metrics": {name: row["ratio"] for name, row in results.items()}}], key, link["text"]
            )
        elif key.startswith("claim:"):
            text = format_verdicts(results["runs"], key.removeprefix("claim:"))
        else:
            text = format_metric(results["runs"], key, link["text"])
        return f"[{text}]({link['path']}#{key})"

    def render_speed_table(table: re.Match[str]) -> str:
        return table["marker"] + speed_results.render_table(table["name"], store.read_json(speed_results.SPEED_PATH))

    return _SPEED_TABLE.sub(render_speed_table, FIGURE.sub(render_link, markdown))


def main() -> None:
    """Update every page that can be rendered, and then exit with the errors of the others."""
    errors = []
    for page in PAGES:
        try:
            store.write_text(page, render_figures(page.read_text(encoding="utf-8"), page.parent))
        except (ValueError, FileNotFoundError) as error:
            errors.append(f"{page.name}: {error}")
    if errors:
        raise SystemExit("\n".join(errors))


if __name__ == "__main__":
    main()
