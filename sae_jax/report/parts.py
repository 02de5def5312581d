"""Tables, figures and formatting helpers for the report modules."""

import base64
import dataclasses
import io
import json
import re
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Results = dict[str, Any]
type Cell = str | Sequence[tuple[str, float]]
"""Plain text, or (text, activation) spans that are highlighted relative to the cell's peak."""

FEATURE_TOKEN_COUNT = 3
MAX_LABEL_LENGTH = 32
"""Characters in a tick label. A longer one leaves no room for the axes."""
PROMOTES_DEFINITION = "The tokens whose logits a feature's decoder row raises most, ignoring later layers."

FOREGROUND_COLOUR = "#1f2328"
BACKGROUND_COLOUR = "#ffffff"
PRIMARY_COLOUR = "#1f77b4"
"""The measured quantity. It is matplotlib's C0."""
HIGHLIGHT_COLOUR = "#ff7f0e"
"""A result that is beyond its controls. It is matplotlib's C1."""
MUTED_COLOUR = "#59636e"
"""Baselines and controls."""
REFERENCE_COLOUR = "#c8cdd3"
"""Reference lines, such as zero or chance."""
BAND_COLOUR = "#d8dee4"
GRID_COLOUR = "#eef0f2"
DARK_THEME_COLOURS = {
    FOREGROUND_COLOUR: "#e6edf3",
    BACKGROUND_COLOUR: "#0d1117",
    PRIMARY_COLOUR: "#58a6ff",
    MUTED_COLOUR: "#9ea7b3",
    REFERENCE_COLOUR: "#59636e",
    BAND_COLOUR: "#3d444d",
    GRID_COLOUR: "#21262d",
}
"""Any other colour is the same in both themes."""
FIGURE_STYLE: dict[Any, Any] = {
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), FOREGROUND_COLOUR
    ),
    **dict.fromkeys(("figure.facecolor", "axes.facecolor", "savefig.facecolor"), BACKGROUND_COLOUR),
    "legend.edgecolor": BAND_COLOUR,
    # The viewer's fonts render the text, so tokens in any script are legible.
    "svg.fonttype": "none",
    "svg.hashsalt": "sae-jax",
}


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: Sequence[Sequence[Cell]]
    notes: list[str] = dataclasses.field(default_factory=list)
    detail: bool = False
    """Shown only in report.html, below the figures."""
    link: str | None = None
    """Relative URL that the title links to."""


@dataclasses.dataclass(frozen=True)
class Figure:
    caption: str
    svg: bytes
    """In the light theme, as it is written for papers."""

    @property
    def uri(self) -> str:
        return _encode_svg_uri(self.svg)

    @property
    def dark_uri(self) -> str:
        svg = re.sub(
            r"(?:(?<=fill: )|(?<=stroke: ))#[0-9a-f]{6}(?=[^<>]*>)",
            lambda match: DARK_THEME_COLOURS.get(match[0], match[0]),
            self.svg.decode(),
        )
        return _encode_svg_uri(svg.encode())


def draw_figure(
    caption: str,
    plot: Callable[[Axes], None],
    height: float = 3.2,
    legend_above: bool = False,
    width: float = 5,
) -> Figure:
    """`height` and `width` are in inches. Text becomes too small on a phone if `width` exceeds about 6."""
    # It takes half a second to import, and some reports draw nothing.
    import matplotlib
    from matplotlib.figure import Figure as Canvas

    svg = io.BytesIO()
    with matplotlib.rc_context(FIGURE_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        canvas = Canvas(figsize=(width, height), layout="constrained")
        axes = canvas.add_subplot()
        plot(axes)
        axes.spines[["top", "right"]].set_visible(False)
        if legend_above:
            canvas.legend(loc="outside upper center", ncols=2, frameon=False, fontsize="small")
        elif axes.get_legend_handles_labels()[0]:
            axes.legend(framealpha=0.9, fontsize="small")
        canvas.savefig(svg, format="svg", metadata={"Date": None})
    return Figure(caption, svg.getvalue())


def _encode_svg_uri(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def quote_text(text: str) -> str:
    """Quote `text` and escape its control characters, so that a terminal does not interpret them."""
    quoted = json.dumps(text, ensure_ascii=False)
    return re.sub(r"[\x7f-\x9f]", lambda match: f"\\u{ord(match[0]):04x}", quoted)


def format_feature(row: Results) -> str:
    """Return `row["feature"]` with the first of `row["tokens"]`, which results of older releases lack."""
    tokens = format_tokens(row.get("tokens") or ())
    return f"{row['feature']} ({tokens})" if tokens else str(row["feature"])


def format_tokens(tokens: Sequence[str]) -> str:
    return ", ".join(map(quote_text, tokens[:FEATURE_TOKEN_COUNT]))


def get_peak(spans: Sequence[tuple[str, float]]) -> float:
    """Return the largest absolute activation in `spans`."""
    return max((abs(activation) for _, activation in spans), default=0)


def format_cell(cell: Cell) -> str:
    """Return `cell` as plain text. Spans are quoted, with brackets around the peak."""
    if isinstance(cell, str):
        return cell
    peak = get_peak(cell)
    marked = "".join(f"[{text}]" if peak and abs(value) == peak else text for text, value in cell)
    return quote_text(marked) if marked else ""


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, which must have a regular plural."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_value(value: Any, format_spec: str = "") -> str:
    return "n/a" if value is None else format(value, format_spec)


def format_interval(bounds: list[float] | None, format_spec: str = ".3f") -> str:
    return "n/a" if bounds is None else f"{bounds[0]:{format_spec}} to {bounds[1]:{format_spec}}"


def describe_overlap(results: Results) -> list[str]:
    count = results["overlap_dropped"]
    return [
        f"Excluded, so that training and held-out data do not overlap: {count:,} documents or stored rows."
    ] * bool(count)


def format_sae(results: Results, row: Results) -> str:
    """Return a row's layer, with its SAE's directory if several SAEs read one layer."""
    if "sae" not in row:
        return str(row["layer"])
    names = [path.rpartition("/")[2] for path in results["saes"]]
    return f"{row['layer']} ({(names if len(set(names)) == len(names) else results['saes'])[row['sae']]})"


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
