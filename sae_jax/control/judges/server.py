"""An OpenAI-compatible server as a judge, through the official client, which handles retries."""

import concurrent.futures
import dataclasses
import json
import os
import re
import urllib.parse
from collections.abc import Sequence
from typing import Self, override

import openai

from sae_jax.config.judge import JudgeConfig
from sae_jax.control.judges.rubrics import Rubric
from sae_jax.control.judges.verdicts import Exchange, ScoreCallback
from sae_jax.errors import UserError, get_first_line
from sae_jax.runtime.progress import create_progress_bar

_DIGIT = r"([1-5])(?:\s*(?:/|out\sof)\s*5)?"
_SCORE = re.compile(
    rf"""(?:(?:score|rating)[\s:=]*)?{_DIGIT}(?:[\s.!]*|\s*[:(\n–—]\D*|\s-\s\D*)
    |the\ (?:score|rating|response)\ is:?\ {_DIGIT}\.""",
    re.IGNORECASE | re.VERBOSE,
)


def parse_score(reply: str | None) -> float | None:
    """Parse a reply that states exactly one score. Return None otherwise, as for a digit within prose."""
    if not isinstance(reply, str):
        return None
    match = _SCORE.fullmatch(re.sub(r"""[*"'`]""", "", reply.rpartition("</think>")[2]).strip())
    return float(match[1] or match[2]) if match else None


class _ThirdPartyClient(openai.OpenAI):
    """Sends fixed headers and `api_key` only.

    The base class adds OPENAI_CUSTOM_HEADERS, OPENAI_ORG_ID and OPENAI_PROJECT_ID whatever the host.
    """

    @property
    @override
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": self.user_agent,
        }


@dataclasses.dataclass(frozen=True)
class ServerJudge:
    client: openai.OpenAI
    model: str
    config: JudgeConfig
    rubric: Rubric

    @classmethod
    def connect(cls, config: JudgeConfig, rubric: Rubric) -> Self:
        is_openai = urllib.parse.urlsplit(str(config.url)).hostname == "api.openai.com"
        key_variable = config.key_variable or ("OPENAI_API_KEY" if is_openai else None)
        if key_variable and not os.environ.get(key_variable):
            raise UserError(
                f"the environment variable {key_variable} is unset or empty, and judge.url needs its key"
            )
        api_key = os.environ[key_variable] if key_variable else "none"
        client = (openai.OpenAI if is_openai else _ThirdPartyClient)(
            base_url=config.url,
            api_key=api_key,
            timeout=config.timeout,
            max_retries=config.retries,
            # Otherwise an Authorization in OPENAI_CUSTOM_HEADERS would replace the key of judge.key_variable.
            default_headers={"Authorization": f"Bearer {api_key}"} if config.key_variable else None,
        )
        try:
            model_names = [config.model] if config.model else [model.id for model in client.models.list()]
        except (openai.OpenAIError, AttributeError, TypeError) as error:
            raise UserError(
                f"cannot list the models of {config.url}: set judge.model ({get_first_line(error)})"
            ) from error
        if len(model_names) != 1:
            raise UserError(
                f"set --config.judge.model to one of the server's: {', '.join(model_names)[:200]}"
            )
        return cls(client, model_names[0], config, rubric)

    @property
    def identity(self) -> str:
        return f"{self.config.url} {self.model} {self.rubric.instruction}"

    def score_exchanges(self, exchanges: Sequence[Exchange], store_scores: ScoreCallback) -> None:
        """Score `exchanges` in parallel. A failure after all retries raises once pending requests finish."""
        pool = concurrent.futures.ThreadPoolExecutor(self.config.parallel)
        try:
            futures = [
                pool.submit(
                    lambda index: store_scores([index], [self._request_score(exchanges[index])]), index
                )
                for index in range(len(exchanges))
            ]
            with create_progress_bar("judging", len(futures), "response") as bar:
                for future in concurrent.futures.as_completed(futures):
                    future.result()
                    bar.update()
        except openai.OpenAIError as error:
            cause = get_first_line(error)[:200].replace(
                self.client.api_key if self.client.api_key != "none" else "\0", "…"
            )
            raise UserError(
                f"the judge at {self.config.url} failed ({cause}); the same command resumes the run"
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)

    def _request_score(self, exchange: Exchange) -> float | None:
        try:
            reply = self.client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": self.rubric.format_message(exchange)}],
                temperature=0,
                max_tokens=self.config.reply_tokens,
            )
            return parse_score(reply.choices[0].message.content)
        except openai.BadRequestError as error:
            if error.code in ("content_filter", "invalid_prompt", "context_length_exceeded"):
                return None
            raise
        except json.JSONDecodeError, AttributeError, IndexError, TypeError:
            # The client does not validate the response's schema.
            return None
