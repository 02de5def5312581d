"""Four-option questions. The source prompt swaps the correct option with an incorrect one."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from sae_jax.config.control import TaskConfig
from sae_jax.config.schema import DataConfig
from sae_jax.control.tasks.batch import Pair
from sae_jax.control.tasks.task_files import get_packaged_path
from sae_jax.data.tables import convert_to_text, read_records
from sae_jax.errors import UserError
from sae_jax.models.source import ModelSource

LETTERS = "ABCD"
Choices = Annotated[list[str], pydantic.Field(min_length=4, max_length=4)]


class Question(pydantic.BaseModel, coerce_numbers_to_str=True, str_strip_whitespace=True):
    """A row in MMLU's format, with the options as a list or in columns A to D."""

    question: str
    choices: Choices | pydantic.Json[Choices]
    answer: Annotated[
        Literal[0, 1, 2, 3],
        pydantic.BeforeValidator(lambda answer: list("0123abcd").index(str(answer).lower()) % 4),
    ]


def iterate_pairs(
    config: TaskConfig, data: DataConfig, model: ModelSource, random: np.random.Generator
) -> Iterator[Pair]:
    name, encoding = (
        (config.data, data.encoding) if config.data else (get_packaged_path("questions.tsv"), "utf-8")
    )
    # Different questions share a stem, such as "Which of these is true?", so the choices are part of the key.
    questions = {}
    for location, record in read_records(name, encoding, ("question", "answer")):
        question = _parse_question(location, record)
        questions[question.question, *question.choices] = location, question
    records = list(questions.values())
    for index in random.permutation(len(records)):
        location, question = records[index]
        correct_index = question.answer
        wrong_indices = random.permutation(
            [choice_index for choice_index in range(4) if choice_index != question.answer]
        ).tolist()
        swapped = list(question.choices)
        swapped[correct_index], swapped[wrong_indices[0]] = swapped[wrong_indices[0]], swapped[correct_index]
        if swapped != question.choices:
            source, target = (
                _format_prompt(question.question, choices) for choices in (swapped, question.choices)
            )
            yield Pair(
                source,
                target,
                [[LETTERS[choice_index]] for choice_index in (correct_index, *wrong_indices)],
                location=location,
            )


def _parse_question(location: str, record: dict[str, Any]) -> Question:
    choices = [record.get(letter) for letter in LETTERS.lower()]
    question = convert_to_text(record.get("question"), location) or None
    try:
        return Question.model_validate({"choices": choices, **record, "question": question})
    except pydantic.ValidationError as error:
        raise UserError(
            f"{location} needs a question, four choices, and an answer from 0 to 3 or A to D"
        ) from error


def _format_prompt(question: str, choices: list[str]) -> str:
    lines = "".join(f"{letter}. {choice}\n" for letter, choice in zip(LETTERS, choices, strict=True))
    return f"Question: {question}\n{lines}Answer:"
