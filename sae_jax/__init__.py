"""Train sparse autoencoders on Hugging Face language models, and test whether their features do anything."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sae_jax.api.feature import Feature
    from sae_jax.api.lens import Lens
    from sae_jax.api.results import Attribution, CausalTestResult, EncodedText, Evaluation, Example
    from sae_jax.api.training import train_sae
    from sae_jax.control.sparse.intervention import load_intervention
    from sae_jax.errors import UserError
    from sae_jax.models.language_model import LanguageModel, load_model
    from sae_jax.probing.edits import FeatureEdit
    from sae_jax.sae.files import load_sae
    from sae_jax.sae.sae import Sae

# A literal list, since type checkers evaluate nothing else.
__all__ = [
    "Attribution",
    "CausalTestResult",
    "EncodedText",
    "Evaluation",
    "Example",
    "Feature",
    "FeatureEdit",
    "LanguageModel",
    "Lens",
    "Sae",
    "UserError",
    "load_intervention",
    "load_model",
    "load_sae",
    "train_sae",
]

_MODULES = {
    "Attribution": "api.results",
    "CausalTestResult": "api.results",
    "EncodedText": "api.results",
    "Evaluation": "api.results",
    "Example": "api.results",
    "Feature": "api.feature",
    "FeatureEdit": "probing.edits",
    "LanguageModel": "models.language_model",
    "Lens": "api.lens",
    "Sae": "sae.sae",
    "UserError": "errors",
    "load_intervention": "control.sparse.intervention",
    "load_model": "models.language_model",
    "load_sae": "sae.files",
    "train_sae": "api.training",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import on first use, so that the command line starts without jax."""
        if name not in _MODULES:
            raise AttributeError(f"module 'sae_jax' has no attribute {name!r}")
        return getattr(importlib.import_module(f"sae_jax.{_MODULES[name]}"), name)
