"""xformers' attention biases. Each is a set of attention()'s options."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._contract.errors import UnsupportedError
from .._contract.validation import reject

_Device = torch.device | str | None
_Window = tuple[int | None, int | None]
_Blocks = TypeVar("_Blocks", bound="Blocks")


class Bias:
    # Whether the first query lines up with the first key, or else the last with the last.
    _top_left = False

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__ and "materialize" in vars(cls):
            cls._options = Bias._refuse  # type: ignore[method-assign]

    def _refuse(self, device: torch.device) -> dict[str, Any]:
        raise UnsupportedError(
            f"attn_bias: {type(self).__name__} is a mask of your own: pass what its materialize() returns"
        )

    def _window(self) -> _Window:
        return None, None

    def _options(self, device: torch.device) -> dict[str, Any]:
        return {"window": self._window(), "q_offset": 0 if self._top_left else None}

    def to(self, device: _Device) -> "Bias":
        return self

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: _Device = "cpu"
    ) -> Tensor:
        """Return the dense bias, 0 or -inf."""
        *_, q_len, kv_len = shape
        offset = 0 if self._top_left else kv_len - q_len
        left, right = self._window()
        seen = torch.ones(q_len, kv_len, dtype=torch.bool, device=device)
        seen = seen if left is None else seen.triu(offset - left)
        seen = seen if right is None else seen.tril(offset + right)
        return torch.zeros(tuple(shape), dtype=dtype, device=device).masked_fill_(~seen, -torch.inf)


class _Causal(Bias):
    def _window(self) -> _Window:
        return None, 0


@dataclass
class _Local(Bias):
    """Causal, within the latest `_window_size` keys."""

    _window_size: int

    def __post_init__(self) -> None:
        if not isinstance(self._window_size, int) or self._window_size < 1:
            reject("window_size", repr(self._window_size), "an int that is at least 1")

    def _window(self) -> _Window:
        return self._window_size - 1, 0


@dataclass
class _TwoSided(Bias):
    """Within `window_left` keys before the query's position and `window_right` after it."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        if min(self.window_left, self.window_right) < 0:
            reject("window_left, window_right", self._window(), "ints that are at least 0")

    def _window(self) -> _Window:
        return self.window_left, self.window_right


@dataclass
class LocalAttentionFromBottomRightMask(_TwoSided):
    """A window on both sides, with the last query at the last key."""


class LowerTriangularMask(_Causal):
    """Query i sees keys up to i."""

    _top_left = True

    def __init__(self, device: _Device = None) -> None:
        pass

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """LowerTriangularMask, and a tensor added to the scores."""

    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def _options(self, device: torch.device) -> dict[str, Any]:
        return {**super()._options(device), "bias": self._bias}

    def to(self, device: _Device) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: _Device = "cpu"
    ) -> Tensor:
        return self._bias + super().materialize(shape, dtype, device)


class LowerTriangularFromBottomRightMask(_Causal):
    """Causal, with the last query at the last key."""

    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(_Local, LowerTriangularFromBottomRightMask):
    _window_size: int


@dataclass
class _Sequences:
    """Where packed sequences lie. With padding, each owns that many slots and uses the first `seqlen`."""

    seqstart: Tensor
    seqstart_py: list[int]
    seqlen_py: list[int]
    max_seqlen: int
    min_seqlen: int
    seqlen: Tensor | None = None
    padding: int | None = None

    @staticmethod
    def of(name: str, lengths: Sequence[int], device: _Device, padding: int | None = None) -> "_Sequences":
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        lengths = [operator.index(length) for length in lengths]
        if any(length < 0 or (padding is not None and length > padding) for length in lengths):
            reject(
                name,
                lengths,
                "lengths of at least 0" + ("" if padding is None else f" and at most {padding}"),
            )
        starts = [0, *itertools.accumulate(lengths if padding is None else [padding] * len(lengths))]
        used = None if padding is None else torch.tensor(lengths, dtype=torch.int32, device=device)
        bounds = torch.tensor(starts, dtype=torch.int32, device=device)
        return _Sequences(
            bounds, starts, lengths, max(lengths, default=0), min(lengths, default=0), used, padding
        )

    def to(self, device: _Device) -> "_Sequences":
        seqlen = None if self.seqlen is None else self.seqlen.to(device)
        return replace(self, seqstart=self.seqstart.to(device), seqlen=seqlen)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + n) for start, n in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            reject("tensor", f"shape {tuple(x.shape)}", f"shape (1, {self.seqstart_py[-1]}, ...)")
        counts = batch_sizes or [1] * len(self.seqlen_py)
        cuts = [self.seqstart_py[index] for index in itertools.accumulate(counts)]
        return [part.unflatten(0, (n, -1)) for n, part in zip(counts, x[0].tensor_split(cuts), strict=False)]


@dataclass
class Blocks(Bias):
    """Sequences laid end to end in a batch of 1. Each one's queries see only its own keys."""

    q_seqinfo: _Sequences
    k_seqinfo: _Sequences

    def _check(self, q_len: int, kv_len: int) -> None:
        totals = self.q_seqinfo.seqstart_py[-1], self.k_seqinfo.seqstart_py[-1]
        if totals != (q_len, kv_len):
            reject(
                "attn_bias", f"{totals}", f"sequences that add up to the queries and keys, {(q_len, kv_len)}"
            )

    def _options(self, device: torch.device) -> dict[str, Any]:
        queries, keys = self.q_seqinfo, self.k_seqinfo
        return {
            **super()._options(device),
            "cu_seqlens_q": queries.seqstart.to(device),
            "cu_seqlens_k": keys.seqstart.to(device),
            "max_seqlen_q": queries.max_seqlen,
            "max_seqlen_k": keys.padding or keys.max_seqlen,
            "kv_lens": None if keys.seqlen is None else keys.seqlen.to(device),
        }

    def to(self: _Blocks, device: _Device) -> _Blocks:
        return replace(self, q_seqinfo=self.q_seqinfo.to(device), k_seqinfo=self.k_seqinfo.to(device))

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: _Device = "cpu"
    ) -> Tensor:
        self._check(*shape[-2:])
        dense = torch.full(tuple(shape[-2:]), -torch.inf, dtype=dtype, device=device)
        for queries, keys in zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True):
            block = dense[slice(*queries), slice(*keys)]
            block.copy_(super().materialize(block.shape, dtype, device))
        return dense.expand(tuple(shape))


def _pair(
    q_seqlen: Sequence[int],
    kv_seqlen: Sequence[int] | None,
    device: _Device = None,
    padding: int | None = None,
) -> tuple[_Sequences, _Sequences]:
    queries = _Sequences.of("q_seqlen", q_seqlen, device)
    if kv_seqlen is None:
        return queries, queries
    if len(kv_seqlen) != len(q_seqlen):
        reject("kv_seqlen", f"{len(kv_seqlen)} lengths", f"q_seqlen's {len(q_seqlen)}")
    return queries, _Sequences.of("kv_seqlen", kv_seqlen, device, padding)


def _lengths(batches: Sequence[Tensor]) -> list[int]:
    return [batch.shape[1] for batch in batches for _ in range(batch.shape[0])]


def _joined(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([batch.flatten(0, 1) for batch in batches])[None]


@dataclass
class BlockDiagonalMask(Blocks):
    """Packed sequences."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: _Device = None
    ) -> "BlockDiagonalMask":
        return cls(*_pair(q_seqlen, kv_seqlen, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """Pack batches of different lengths. `split` undoes it."""
        mask = cls(*_pair(_lengths(tensors), None, tensors[0].device), [len(batch) for batch in tensors])
        return mask, _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        sequences = _pair(_lengths(tensors_q), _lengths(tensors_k), tensors_q[0].device)
        mask = cls(*sequences, [len(batch) for batch in tensors_q])
        return mask, _joined(tensors_q), _joined(tensors_k), None if tensors_v is None else _joined(tensors_v)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size
        )

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size
        )


class BlockDiagonalCausalMask(_Causal, BlockDiagonalMask):
    """Packed sequences, each causal from its first query and key."""

    _top_left = True


class BlockDiagonalCausalFromBottomRightMask(_Causal, BlockDiagonalMask):
    """Packed sequences, each causal with its last query at its last key."""


@dataclass
class BlockDiagonalCausalLocalAttentionMask(_Local, BlockDiagonalCausalMask):
    _window_size: int = 0


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(_Local, BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


class BlockDiagonalPaddedKeysMask(Blocks):
    """Packed queries on a cache in which each sequence has `kv_padding` slots."""

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,  # Unused in xformers too.
        *,
        device: _Device = None,
    ) -> "BlockDiagonalPaddedKeysMask":
        return cls(*_pair(q_seqlen, kv_seqlen, device, kv_padding))

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )


class BlockDiagonalCausalWithOffsetPaddedKeysMask(_Causal, BlockDiagonalPaddedKeysMask):
    """The same, causal with each sequence's last query at its last used key."""


@dataclass
class BlockDiagonalLocalAttentionPaddedKeysMask(_TwoSided, BlockDiagonalPaddedKeysMask):
    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
    ) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return cls(*_pair(q_seqlen, kv_seqlen, None, kv_padding), window_left, window_right)


@dataclass
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(_Local, BlockDiagonalPaddedKeysMask):
    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionPaddedKeysMask":
        return cls(*_pair(q_seqlen, kv_seqlen, None, kv_padding), window_size)
