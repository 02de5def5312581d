"""Readouts under many additive edits, with a hook: whole passes over batches of edited prompts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baselines.hooks import ModelWithSae


class Edit(NamedTuple):
    prompt: int
    amounts: Tensor
    """One for each token of the prompt."""
    direction: Tensor


class ReadoutEvaluator:
    """An answer and a foil are one token each. With no answer, the readout is the prompt's own tokens."""

    def __init__(self, peer: ModelWithSae, texts: Sequence[str], answers: dict[str, Sequence[str]]) -> None:
        self.peer, self.rows = peer, peer.rows(texts)
        self._options = (
            [[ids[0] for ids in peer.tokenise(answers[text]) if ids] for text in texts] if answers else []
        )
        self.codes: dict[int, tuple[Tensor, Tensor]] = {}
        self.masks: dict[int, Tensor] = {}
        self._unedited: dict[int, Tensor] = {}
        for prompts, tokens in peer.batches(self.rows):
            x = peer.read(tokens).float()
            mask, (values, indices) = peer.mask(tokens, x), peer.encode(x)
            lengths = torch.tensor([len(self.rows[prompt]) for prompt in prompts])
            predictions = peer.predict(tokens, torch.arange(tokens.shape[1]) < lengths[:, None])
            for row, (prompt, part) in enumerate(
                zip(prompts, predictions.split(lengths.tolist()), strict=True)
            ):
                self.masks[prompt], self._unedited[prompt] = mask[row, : len(part)], part
                self.codes[prompt] = (values * mask[..., None])[row, : len(part)], indices[row, : len(part)]

    def get_activations(self, prompt: int, feature: int) -> Tensor:
        values, indices = self.codes[prompt]
        return (values * (indices == feature)).sum(1)

    def measure_readouts(self, edits: Sequence[Edit]) -> Tensor:
        changes = torch.zeros(len(edits))
        for index, is_read, after in self._predict(edits, reads_edited_only=False):
            prompt = edits[index].prompt
            before = self._unedited[prompt][is_read]
            if self._options:
                answer, *foil = self._options[prompt]
                changes[index] = (
                    after[0, answer] - before[0, answer] - (after[0, foil] - before[0, foil]).sum()
                )
            else:
                targets = torch.tensor(self.rows[prompt]).roll(-1)[is_read, None]
                changes[index] = (after.gather(1, targets) - before.gather(1, targets)).sum()
        return changes

    def compare_predictions(self, edits: Sequence[Edit], marks: Sequence[Sequence[int]] = ()) -> Tensor:
        """Return each edit's count of edited tokens, and their summed KL or, with `marks`, rise of those."""
        sums = torch.zeros(len(edits), 2)
        for index, is_read, after in self._predict(edits, reads_edited_only=True):
            before = self._unedited[edits[index].prompt][is_read]
            if marks:
                change = after[:, marks[index]].logsumexp(1) - before[:, marks[index]].logsumexp(1)
            else:
                change = before.exp() * (before - after)
            sums[index] = torch.tensor([len(after), change.sum()])
        return sums

    def _predict(
        self, edits: Sequence[Edit], reads_edited_only: bool
    ) -> Iterator[tuple[int, Tensor, Tensor]]:
        for indices, tokens in self.peer.batches([self.rows[edit.prompt] for edit in edits]):
            batch = [edits[index] for index in indices]
            masks = [self._select_read_tokens(edit, reads_edited_only) for edit in batch]
            amounts, where = (
                torch.nn.utils.rnn.pad_sequence(parts, True)
                for parts in ([edit.amounts for edit in batch], masks)
            )
            added = amounts[..., None] * torch.stack([edit.direction for edit in batch])[:, None]
            predictions = self.peer.predict(tokens, where, lambda x, added=added: x + added)
            yield from zip(indices, masks, predictions.split(where.sum(1).tolist()), strict=True)

    def _select_read_tokens(self, edit: Edit, reads_edited_only: bool) -> Tensor:
        is_last = torch.arange(len(edit.amounts)) == len(edit.amounts) - 1
        if reads_edited_only:
            return self.masks[edit.prompt] & (~is_last | bool(self._options))
        return is_last if self._options else ((edit.amounts != 0).cumsum(0) > 0) & ~is_last
