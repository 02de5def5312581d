"""Tokenises passages once, into a file of fixed rows."""

import array
import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from etils import epath
from jaxtyping import Int

from sae_jax.data.passages import MAX_PASSAGE_LENGTH, Passage, PassageStore, batch_passages
from sae_jax.data.rows import TOKEN_DTYPE, Span, concatenate_rows


@dataclasses.dataclass(frozen=True)
class Tokeniser:
    encode: Callable[[Sequence[str]], list[list[int]]]
    """Each text's ids, starting with `bos`."""
    bos: int


class TokenFile:
    """Rows that each start with BOS, with BOS between passages too. It grows on demand."""

    def __init__(
        self, corpus: str, path: epath.Path, passages: Iterable[Passage], tokeniser: Tokeniser, context: int
    ) -> None:
        self.span = Span(corpus, str(path), 0, 0, context)
        self.passages = PassageStore()
        """The passages that the file contains, in whole or in part."""
        self._passage_starts = array.array("q")
        self._tokeniser, self._unread = tokeniser, iter(passages)
        self._tokenised: collections.deque[tuple[Passage, list[int]]] = collections.deque()
        self._pending: Int[np.ndarray, " tokens"] = np.empty(0, TOKEN_DTYPE)
        path.write_bytes(b"")

    def append_tokens(self, token_count: int) -> int:
        """Write up to `token_count` more tokens, and return how many were written."""
        context, end = self.span.context, self.span.token_count
        limit = end + token_count
        with open(self.span.path, "ab") as file:
            while end < limit and self._refill(end, limit - end):
                if end % context == 0:
                    tokens = np.array([self._tokeniser.bos], TOKEN_DTYPE)
                    self._pending = self._pending[int(self._pending[0] == self._tokeniser.bos) :]
                else:
                    count = min(limit - end, -end % context)
                    tokens, self._pending = self._pending[:count], self._pending[count:]
                file.write(tokens.tobytes())
                end += len(tokens)
        written_count = end - self.span.token_count
        self.span = dataclasses.replace(self.span, token_count=end)
        return written_count

    def get_passage_indices(self, row_count: int) -> Int[np.ndarray, "rows context"]:
        """Return the index in `passages` of each token in the first `row_count` rows."""
        positions = np.arange(row_count * self.span.context).reshape(row_count, -1)
        return np.searchsorted(self._passage_starts, positions, "right") - 1

    def _refill(self, position: int, missing_count: int) -> bool:
        if not len(self._pending):
            if not self._tokenised and not self._tokenise_batch(missing_count):
                return False
            passage, ids = self._tokenised.popleft()
            self.passages.append(passage)
            self._passage_starts.append(position)
            self._pending = np.array(ids, TOKEN_DTYPE)
        return True

    def _tokenise_batch(self, missing_count: int) -> bool:
        """Read about one character per missing token, since text that a model samples is costly to waste."""
        batch = next(batch_passages(self._unread, min(missing_count, MAX_PASSAGE_LENGTH)), [])
        if batch:
            ids = self._tokeniser.encode([passage.text for passage in batch])
            self._tokenised.extend(zip(batch, ids, strict=True))
        return bool(batch)


def read_passage_ids(span: Span) -> Iterator[list[int]]:
    """Yield the ids between the BOS tokens of stored rows, less the BOS that starts each row."""
    bos = span.read_bos()
    tokens = (token for row in concatenate_rows([span]) for token in row.content[row.is_valid][1:].tolist())
    return (list(ids) for is_bos, ids in itertools.groupby(tokens, bos.__eq__) if not is_bos)
