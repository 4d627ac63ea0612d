"""Record benchmark rows in docs/results/speed.json, and render the tables of docs/speed.md from them."""

from kit import store
from scripts.repository import RESULTS_DIRECTORY, run_git

SPEED_PATH = RESULTS_DIRECTORY / "speed.json"


def record_row(key: str, row: store.JSONObject, command: str, commit: str | None = None) -> None:
    """Store `row` with its command and commit. `key` is CASE/MODEL/SIZE, gpu/CASE/MODEL/SIZE or notebook/NAME."""
    commit = commit or run_git("describe", "--always", "--dirty", "--exclude=*")
    values = {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in row.items()}
    store.update_json(SPEED_PATH, {key: {"make": command, "commit": commit} | values})


def render_table(name: str, rows: dict[str, store.JSONObject]) -> str:
    """Return the Markdown table `name`, which is "cases", "interfaces", "notebooks" or "gpu", without empty columns."""
    format_row = {
        "cases": _format_case,
        "interfaces": _format_interfaces,
        "notebooks": _format_notebook,
        "gpu": _format_gpu_case,
    }[name]
    cells = [formatted for key, row in rows.items() if (formatted := format_row(key, row))]
    headers = [header for header in cells[0] if any(row[header] for row in cells)]
    lines = [headers, ["---"] * len(headers), *([row[header] for header in headers] for row in cells)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _format_case(key: str, row: store.JSONObject) -> dict[str, str] | None:
    if key.startswith(("notebook/", "gpu/")):
        return None
    has_profile = row["limit"] is not None
    return {
        "Case": f"`{key.partition('/')[0]}`",
        "Work": row["work"],
        "Model": row["model"],
        "Peer": row["fastest peer"],
        "kit, s": _format_number(row["kit s"]),
        "Ratio": _format_ratio(row),
        "Target": f"{row['target']:.2g}",
        "Linear": f"{row['linear %']:.0f}%" if has_profile else "",
        "Limit": _format_number(row["limit"]) if has_profile else "",
        "MB, kit / peer": f"{row['kit MB']:,.0f} / {row['peer MB']:,.0f}",
    }


def _format_interfaces(key: str, row: store.JSONObject) -> dict[str, str] | None:
    if "command" not in row:
        return None
    ratios = {"From Python": row["ratio"], "In a notebook": row["notebook"], "As a command": row["command"]}
    return {"Case": f"`{key.partition('/')[0]}`"} | {name: _format_number(ratio) for name, ratio in ratios.items()}


def _format_notebook(key: str, row: store.JSONObject) -> dict[str, str] | None:
    if not key.startswith("notebook/"):
        return None
    return {"Notebook": f"`{key.partition('/')[2]}`", "kit, s": f"{row['kit s']:.0f}", "Ratio": _format_ratio(row)}


def _format_gpu_case(key: str, row: store.JSONObject) -> dict[str, str] | None:
    if not key.startswith("gpu/"):
        return None
    has_profile = "limit" in row
    return {
        "Work": row["work"],
        "Model": row["model"],
        "kit, s": _format_number(row["kit s"]),
        "Ratio": _format_ratio(row),
        "To a graph": f"{row['graph ratio']:.2f}" if "graph ratio" in row else "",
        "Busy": f"{row['busy %']:.0f}%" if has_profile else "",
        "Linear": f"{row['linear %']:.0f}%" if has_profile else "",
        "Limit": _format_number(row["limit"]) if has_profile else "",
        "GiB, kit / peer": f"{row['kit GiB']:.1f} / {row['peer GiB']:.1f}",
    }


def _format_ratio(row: store.JSONObject) -> str:
    emphasis = "**" if row["ratio"] >= row["target"] else "*"
    return f"{emphasis}{_format_number(row['ratio'])}{emphasis}"


def _format_number(value: float) -> str:
    return f"{value:.{0 if value >= 10 else 1 if value >= 1 else 2}f}"
