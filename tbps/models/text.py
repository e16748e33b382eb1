"""The text branches of the two-branch methods. Each gives an output for every position, [B, L, width]."""

import torch
from torch import Tensor, nn

from tbps.models.kernels import Dropout, attention
from tbps.models.pretrained import PretrainedParts
from tbps.utils.devices import send

BERT_KINDS = ("bert", "distilbert", "electra", "roberta", "xlm-roberta")


def real_positions(lengths: Tensor, size: int) -> Tensor:
    """[B, size]: True at the positions that are not padding."""
    return torch.arange(size, device=lengths.device) < lengths[:, None]


class BiLstm(nn.Module):
    """Word vectors, read by one LSTM in each direction."""

    def __init__(self, words: int, size: int) -> None:
        super().__init__()
        self.width = 2 * size
        self.embedding = nn.Embedding(words, size, padding_idx=0)
        self.forwards, self.backwards = (nn.LSTM(size, size, batch_first=True) for _ in range(2))

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        # Each caption is reversed within its own length. Packed sequences would miss the CPU's fused kernel.
        places = torch.arange(tokens.shape[1], device=tokens.device)
        mirror = torch.where(places < lengths[:, None], lengths[:, None] - 1 - places, places)
        with torch.autocast(tokens.device.type, enabled=False):  # rounding would build up along the caption
            ahead, _ = self.forwards(self.embedding(tokens))
            behind, _ = self.backwards(self.embedding(tokens.gather(1, mirror)))
        return torch.cat([ahead, behind.gather(1, mirror[..., None].expand_as(behind))], dim=-1)

    def blocks(self) -> list[nn.Module]:
        return []


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float = 0.0, **_: object
) -> tuple[Tensor, None]:
    """`kernels.attention`, in the form that transformers calls."""
    return attention(query, key, value, mask, dropout), None


class Bert(nn.Module):
    """A BERT-like encoder from transformers, without its pooler."""

    def __init__(self, parts: PretrainedParts) -> None:
        super().__init__()
        self.encoder = parts.transformer(BERT_KINDS)
        self.encoder.pooler = None
        self.width, self.first_position = self.encoder.config.hidden_size, parts.first_position()

        from transformers import AttentionInterface

        AttentionInterface.register("tbps", _attend)
        self.encoder.set_attn_implementation("tbps")
        for owner in list(self.encoder.modules()):
            for name, child in owner.named_children():
                if isinstance(child, nn.Dropout):
                    setattr(owner, name, Dropout(child.p))
        if parts.settings.activation_checkpointing:
            self.encoder.activation_checkpointing_enable()

    def _run(self, tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        mask = mask[:, None].expand(-1, 1, tokens.shape[1], -1)  # [B, 1, queries, keys]
        return self.encoder(tokens, attention_mask=mask, position_ids=positions + self.first_position)[0]

    def _positions(self, lengths: Tensor, size: int) -> Tensor:
        positions = torch.arange(size, device=lengths.device).expand(lengths.shape[0], -1)
        # RoBERTa gives all its padding the position before the first.
        return positions.where(real_positions(lengths, size), -1) if self.first_position else positions

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        positions = self._positions(lengths, tokens.shape[1])
        return self._run(tokens, positions, real_positions(lengths, tokens.shape[1])[:, None])

    def with_sentences(
        self, tokens: Tensor, lengths: Tensor, sentences: Tensor, sentence_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Also the start token's output for each of `sentences` [N, L], as [N, width].

        The sentences lose their padding and share a few more rows of the same pass, each attending only to itself.
        """
        size, device = tokens.shape[1], tokens.device
        sentence_lengths = sentence_lengths.cpu()  # the packing is planned on the host
        starts = torch.tensor(_pack(sentence_lengths.tolist(), size))
        sentence, position = real_positions(sentence_lengths, size).nonzero(as_tuple=True)
        packed = tokens.new_zeros(3, (int(starts.max()) // size + 1) * size)
        starts, sentence, position = send(starts, device), send(sentence, device), send(position, device)
        packed[:, starts[sentence] + position] = torch.stack([sentences[sentence, position], position, sentence + 1])
        packed_tokens, packed_positions, owner = packed.view(3, -1, size)
        hidden = self._run(
            torch.cat([tokens, packed_tokens]),
            torch.cat([self._positions(lengths, size), packed_positions]),
            torch.cat(
                [real_positions(lengths, size)[:, None].expand(-1, size, -1), owner[..., None] == owner[:, None]]
            ),
        )
        return hidden[: len(tokens)], hidden[len(tokens) :].flatten(0, 1)[starts]

    def blocks(self) -> list[nn.Module]:
        return list(next(module for module in self.encoder.modules() if isinstance(module, nn.ModuleList)))


def _pack(lengths: list[int], size: int) -> list[int]:
    """Where each length starts in rows of `size`, counted through all rows. The longest are placed first."""
    starts, used = [0] * len(lengths), [0] * len(lengths)
    for item in sorted(range(len(lengths)), key=lambda item: -lengths[item]):
        row = next(row for row, taken in enumerate(used) if taken + lengths[item] <= size)
        starts[item] = row * size + used[row]
        used[row] += lengths[item]
    return starts
