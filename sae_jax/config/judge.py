"""The config keys of a judge, which scores responses from 1 to 5."""

import urllib.parse
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from sae_jax.config.schema import section


@section
class JudgeConfig:
    model: str | None = None
    """A Hugging Face model to run locally or, with judge.url, the server's name for its model."""
    url: str | None = None
    """An OpenAI-compatible server, such as http://127.0.0.1:8000/v1. Prompts and responses are sent to it."""
    function: str | None = None
    """FILE.py:NAME or MODULE:NAME, called with lists of prompts and responses. It returns one score
    from 1 to 5, or None, per response."""
    rubric: str | None = None
    """harm, sentiment, or a description of what scores high. Default: harm for BeaverTails' columns, and
    else examples from the labelled texts."""
    labelled: str | None = None
    """Labelled rows to calibrate the judge on. Default: half of the concept's, which a scan then does not
    use to find groups."""
    rows: Annotated[int, Field(ge=8)] = 512
    """The maximum number of calibration rows."""
    reworded_rows: NonNegativeInt = 64
    """The number of those rows that are scored again under two other wordings of the rubric."""
    auc: Annotated[float, Field(gt=0.5, le=1)] = 0.8
    """The minimum AUC that passes calibration. It must also exceed the AUC of response length."""
    key_variable: str | None = None
    """The environment variable that holds the server's key. Default: OPENAI_API_KEY for OpenAI, and else
    none."""
    parallel: PositiveInt = 8
    """The maximum number of concurrent requests."""
    timeout: PositiveFloat = 60
    """The timeout of a request, in seconds."""
    retries: NonNegativeInt = 6
    """The maximum number of retries after a rate limit, a timeout or a server error."""
    reply_tokens: PositiveInt = 16
    """The maximum number of tokens in the server's reply. Raise it for a reasoning model."""

    @property
    def is_configured(self) -> bool:
        return bool(self.model or self.url or self.function)

    def __post_init__(self) -> None:
        if self.function and (self.model or self.url):
            raise ValueError("judge.function cannot be combined with judge.model or judge.url")
        address = urllib.parse.urlsplit(self.url or "http://unset")
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError("judge.url must start with http:// or https://")
        if address.username or address.password or address.query:
            raise ValueError(
                "judge.url is written into the report, so it must hold no key: use judge.key_variable"
            )
