"""Judges behind one interface. A judge sees a prompt and a response, and never the layer or the condition."""

import dataclasses
from collections.abc import Callable, Sequence

from etils import epath

from sae_jax.config.judge import JudgeConfig
from sae_jax.control.judges.function import FunctionJudge, JudgeFunction, resolve_function
from sae_jax.control.judges.local import LocalJudge
from sae_jax.control.judges.rubrics import make_rubrics
from sae_jax.control.judges.verdicts import CachedJudge, Judge
from sae_jax.data.prompts import LabelledTable
from sae_jax.errors import UserError
from sae_jax.models.language_model import LanguageModel, load_model

NO_JUDGE_MESSAGE = "set --config.judge.model, --config.judge.url or --config.judge.function"


def make_judges(
    config: JudgeConfig,
    examples: LabelledTable | None = None,
    folder: epath.Path | None = None,
    function: JudgeFunction | None = None,
    load: Callable[[str], LanguageModel] = load_model,
) -> Sequence[CachedJudge]:
    """Return one judge per rubric wording, the primary one first. Scores are cached under `folder`."""
    judges: list[Judge]
    if function := resolve_function(config, function):
        # A function's code can change while its name does not, so its scores are cached in memory only.
        return [CachedJudge(FunctionJudge(function))]
    if config.url:
        # Imported lazily: importing `openai` takes about a second.
        from sae_jax.control.judges.server import ServerJudge

        first_rubric, *other_rubrics = make_rubrics(config.rubric, examples)
        server = ServerJudge.connect(config, first_rubric)
        judges = [server, *(dataclasses.replace(server, rubric=rubric) for rubric in other_rubrics)]
    elif config.model:
        rubrics = make_rubrics(config.rubric, examples)
        model = load(config.model)
        judges = [LocalJudge(model, rubric) for rubric in rubrics]
    else:
        raise UserError(NO_JUDGE_MESSAGE)
    return [CachedJudge(judge, folder) for judge in judges]
