"""TfIdfVectorizer."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpuep.host.lookup import Lookup, choose, texts_or_integers
from gpuep.host.scores import as_rows
from gpuep.ir.dtypes import Array


class TfIdfVectorizer:
    """The pool is a trie. All positions of all rows walk it together, one token a step."""

    def __init__(
        self,
        max_gram_length: int,
        max_skip_count: int,
        min_gram_length: int,
        mode: str,
        ngram_counts: Sequence[int],
        ngram_indexes: Sequence[int],
        pool_int64s: Sequence[int] = (),
        pool_strings: Sequence[str] = (),
        weights: Sequence[float] = (),
    ) -> None:
        choose("mode", mode, ("TF", "IDF", "TFIDF"))
        pool, columns = texts_or_integers(pool_strings, pool_int64s), np.array(ngram_indexes, np.int64)
        if not 0 < min_gram_length <= max_gram_length or max_skip_count < 0 or columns.min() < 0:
            raise ValueError("gram lengths must be positive and in order, and skips and indexes not negative")
        self._mode, self._shortest, self._skips = mode, min_gram_length, max_skip_count
        self._columns, self._width = columns, int(columns.max()) + 1
        self._weights = np.array(weights if weights and mode != "TF" else [1] * columns.size, np.float32)
        self._tokens = Lookup(pool)
        self._base = pool.size + 1
        pieces = np.split(self._tokens(pool), ngram_counts[1:])
        grams = [piece.reshape(-1, length) for length, piece in enumerate(pieces, 1)]
        if not sum(map(len, grams)) == columns.size == self._weights.size:
            raise ValueError("ngram_indexes and weights need one entry for each gram in the pool")
        numbers = np.split(np.arange(columns.size), np.cumsum([len(each) for each in grams]))
        # For each length: the trie's edges, and the number of the gram that ends at each of them, or -1.
        self._levels: list[tuple[Lookup, Array]] = []
        states = [np.zeros(len(each), np.int64) for each in grams[:max_gram_length]]
        for level in range(len(states)):
            keys = [states[longer] * self._base + grams[longer][:, level] for longer in range(level, len(states))]
            edges = Lookup(np.unique(np.concatenate(keys)))
            states[level:] = map(edges, keys)
            ends = np.full(edges.missing, -1)
            ends[states[level]] = numbers[level]
            self._levels.append((edges, ends))

    def __call__(self, x: Array) -> Array:
        rows = as_rows(x.reshape(1) if x.ndim == 0 else x)
        result = np.zeros((len(rows), self._width), np.float32)
        for row, gram in self._occurrences(self._tokens(rows)):
            cells, amounts = row * self._width + self._columns.take(gram), self._weights.take(gram)
            if self._mode == "IDF":
                result.reshape(-1)[cells] = amounts
            else:
                np.add.at(result.reshape(-1), cells, amounts)
        return result if x.ndim == 2 else result[0]

    def _occurrences(self, tokens: Array) -> Iterator[tuple[Array, Array]]:
        """Rows and numbers of the grams that occur."""
        width, flat = tokens.shape[1], tokens.reshape(-1)
        starts = np.flatnonzero(flat != self._tokens.missing)
        for step in range(1, min(self._skips + 1, width) + 1):
            positions, states = starts, np.zeros_like(starts)
            for level, (edges, ends) in enumerate(self._levels):
                if level:
                    inside = positions % width + step < width
                    positions, states = positions[inside] + step, states[inside]
                states = edges(states * self._base + flat.take(positions))
                alive = states != edges.missing
                positions, states = positions[alive], states[alive]
                if level + 1 >= self._shortest and (level or step == 1):  # A single token has no skips to count.
                    grams = ends.take(states)
                    yield positions[grams >= 0] // width, grams[grams >= 0]
