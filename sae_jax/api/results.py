"""What the lens's methods return. Each draws itself in a notebook, and prints as a table in a terminal."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse
from jaxtyping import Float, Int
from tabulate import tabulate

from sae_jax.control.plan import Plan
from sae_jax.features.examples import Spans
from sae_jax.report import notebook
from sae_jax.report.page import render_text

if TYPE_CHECKING:
    from sae_jax.api.feature import Feature

SHOWN_FEATURE_COUNT = 3


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class EncodedText:
    """A text's tokens with one SAE's codes. BOS comes first, and has no active feature."""

    tokens: list[str]
    """They join up to the text, so BOS is the empty string."""
    ids: Int[np.ndarray, " tokens"]
    codes: scipy.sparse.csr_array
    """[tokens, latents]."""

    def get_activations(self, feature: int) -> Float[np.ndarray, " tokens"]:
        return self.codes[:, [feature]].toarray().ravel()

    def _describe_tokens(self) -> list[tuple[str, float, str]]:
        """Return each token's text, its largest activation, and its strongest features."""
        rows = []
        for index, token in enumerate(self.tokens):
            entries = slice(*self.codes.indptr[index : index + 2])
            pairs = sorted(
                zip(self.codes.data[entries], self.codes.indices[entries], strict=True), reverse=True
            )
            label = ", ".join(f"{feature}: {value:.3g}" for value, feature in pairs[:SHOWN_FEATURE_COUNT])
            rows.append((token, float(pairs[0][0]) if pairs else 0.0, label))
        return rows

    def __repr__(self) -> str:
        rows = [(repr(token), label) for token, _, label in self._describe_tokens()[1:]]
        return tabulate(rows, ["token", "strongest features"], disable_numparse=True)

    def _repr_html_(self) -> str:
        return notebook.render_texts("Each token's strongest feature", [self._describe_tokens()])


@dataclasses.dataclass(frozen=True, repr=False)
class Example:
    spans: Spans
    """Pieces of the text, each with the feature's activation on it."""

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.spans)

    @property
    def activation(self) -> float:
        return max(value for _, value in self.spans)

    def __repr__(self) -> str:
        marked = "".join(f"[{text}]" if value == self.activation else text for text, value in self.spans)
        return f"{self.activation:6.3g}  {marked!r}"

    def _repr_html_(self) -> str:
        return Examples([self])._repr_html_()


class Examples(list[Example]):
    """A feature's examples, the strongest first."""

    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "No example: the feature never fires on the held-out text."

    def render(self, title: str) -> str:
        texts = [[(text, value, f"{value:.3g}") for text, value in example.spans] for example in self]
        return notebook.render_texts(title if self else f"{title}. {self!r}", texts)

    def _repr_html_(self) -> str:
        return self.render("Strongest held-out examples")


@dataclasses.dataclass(frozen=True, repr=False)
class Evaluation:
    """Held-out metrics. One that is undefined is None, with its reason in `results`."""

    fvu: float | None
    l0: float | None
    dead_share: float | None
    delta_ce: float | None
    kl: float | None
    loss_recovered: float | None
    results: dict[str, Any]
    """What `sae-jax evaluate` writes to results.json."""

    @classmethod
    def from_results(cls, results: dict[str, Any]) -> Evaluation:
        names = [field.name for field in dataclasses.fields(cls) if field.name != "results"]
        return cls(**{name: results["saes"][0][name] for name in names}, results=results)

    def __repr__(self) -> str:
        return render_text("evaluate", self.results)

    def _repr_html_(self) -> str:
        return notebook.render_results("evaluate", self.results)


@dataclasses.dataclass(frozen=True, repr=False)
class Attribution:
    features: list[Feature]
    """Each once, by the size of its ablation's effect in either direction."""
    supporting_features: list[Feature]
    """Those of `features` whose ablation lowers the answer."""
    results: dict[str, Any]
    """What `sae-jax attribute` writes to results.json, less each feature's examples."""

    def __repr__(self) -> str:
        return render_text("attribute", self.results)

    def _repr_html_(self) -> str:
        return notebook.render_results("attribute", self.results)


@dataclasses.dataclass(frozen=True, repr=False)
class CausalTestResult:
    """The attributes are those of the ablation test. `results["tests"]` has the steering test too."""

    verdict: str
    reason: str | None
    """Why a verdict is inconclusive, and what would settle it."""
    p: float
    effect: float
    """The features' change in the readout less their controls', in nats."""
    interval: Sequence[float]
    plan: Plan
    results: dict[str, Any]
    """What `sae-jax causal_test` writes to results.json."""

    @classmethod
    def from_results(cls, plan: Plan, results: dict[str, Any]) -> CausalTestResult:
        test = results["tests"][0]
        return cls(
            test["verdict"], test["reason"], test["p"], test["effect"], test["interval"], plan, results
        )

    def __repr__(self) -> str:
        return render_text("causal_test", self.results)

    def _repr_html_(self) -> str:
        return notebook.render_results("causal_test", self.results)
