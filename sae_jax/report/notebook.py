"""HTML fragments for a notebook's cell. They carry no script, and set no style outside themselves."""

from collections.abc import Sequence

from sae_jax.report.page import TEMPLATES, build_content, get_report_module
from sae_jax.report.parts import Results


def render_texts(title: str, texts: Sequence[Sequence[tuple[str, float, str]]]) -> str:
    """Each text is a sequence of (text, activation, tooltip) spans."""
    maximum = max((value for text in texts for _, value, _ in text), default=0) or 1
    return TEMPLATES.get_template("notebook_texts.html").render(title=title, texts=texts, maximum=maximum)


def render_results(command: str, results: Results) -> str:
    content = build_content(get_report_module(command), results)
    return TEMPLATES.get_template("notebook_results.html").render(content)
