"""Text classifiers: a small transformer with a word-level tokenizer, or a pretrained one."""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from torch import Tensor, nn

PADDING, UNKNOWN = 0, 1
_MAX_WORD_COUNT = 30_000
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# A token is a word or any other single character. A checkpoint's embeddings depend on the version.
_TOKEN_PATTERNS = {
    1: r"[\p{L}\p{N}_]+|\S",
    2: rf"[\p{{L}}\p{{M}}\p{{N}}_&&[^{_UNSPACED_SCRIPTS}]]+|\S",
}


class Vocabulary:
    """The tokens that occur more than once, by descending count and then by first occurrence."""

    def __init__(self, texts: Iterable[str], length: int, tokenizer_version: int = 2) -> None:
        pattern = Regex(_TOKEN_PATTERNS[tokenizer_version])
        splitter = pre_tokenizers.Split(pattern, "removed", invert=True)
        counts = Counter(
            token for text in texts for token, _ in splitter.pre_tokenize_str(text.lower())
        )
        frequent = [token for token, count in counts.most_common(_MAX_WORD_COUNT) if count > 1]
        ids = {token: index for index, token in enumerate(["[PAD]", "[UNK]", *frequent])}
        self.tokenizer = Tokenizer(models.WordLevel(ids, unk_token="[UNK]"))
        self.tokenizer.pre_tokenizer = splitter
        self.tokenizer.enable_truncation(length)
        self.tokenizer.enable_padding(pad_id=PADDING, length=length)

    def __len__(self) -> int:
        return self.tokenizer.get_vocab_size()

    def encode(self, texts: NDArray[np.object_]) -> NDArray[np.int64]:
        """Return the ids of each text's first `length` tokens, padded."""
        encodings = self.tokenizer.encode_batch_fast([text.lower() for text in texts])
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        ids[ids[:, 0] == PADDING, 0] = UNKNOWN  # attention over an empty text would give NaN
        return ids


class TextTransformer(nn.Module):
    def __init__(
        self, vocabulary_size: int, length: int, class_count: int, width: int, depth: int = 2
    ) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, width)
        nn.init.normal_(self.words.weight, std=0.1)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, class_count))

    def forward(self, tokens: Tensor) -> Tensor:
        padding = tokens == PADDING
        x = self.words(tokens) + self.positions[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        token_mask = (~padding)[..., None]
        return self.head((x * token_mask).sum(1) / token_mask.sum(1))


class PretrainedClassifier(nn.Module):
    """A Hugging Face encoder with a new head. Needs the `transformers` extra."""

    def __init__(self, name: str, length: int, class_count: int) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        super().__init__()
        self.tokenizer, self.length = AutoTokenizer.from_pretrained(name), length
        self.model = AutoModelForSequenceClassification.from_pretrained(
            name, num_labels=class_count, dtype=torch.float32
        )

    def encode(self, texts: NDArray[np.object_]) -> NDArray[np.int64]:
        """Return the ids plus 1, padded with PADDING, whatever the tokenizer's own padding id."""
        options = {"padding": "max_length", "truncation": True, "max_length": self.length}
        encoded = self.tokenizer(list(texts), padding_side="right", **options)
        return (np.array(encoded["input_ids"], np.int64) + 1) * np.array(encoded["attention_mask"])

    def forward(self, tokens: Tensor) -> Tensor:
        mask = tokens != PADDING
        ids = torch.where(mask, tokens - 1, self.tokenizer.pad_token_id)
        return self.model(input_ids=ids, attention_mask=mask.long()).logits
