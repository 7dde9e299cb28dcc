"""Recurrent, attention and Transformer layers."""

from __future__ import annotations

from functools import partial
from typing import Any

from torchwise.spec.shapes.abstract import Layer, Meaning, Record, Tensor, Unknown, anything
from torchwise.spec.shapes.declaring import (
    declare,
    flag,
    layer,
    need_float,
    need_multiple,
    need_rank,
    need_same,
    need_shape,
    size,
    tensor,
)
from torchwise.spec.shapes.faults import Flaw, MisfitError, Setting, UnsureError
from torchwise.spec.shapes.products import need_features, need_meaning, with_rank
from torchwise.spec.shapes.promotion import is_whole
from torchwise.spec.shapes.sizes import Role, Size, fresh, role_of

PACKED = "packed sequence"


def _sequence(given: Any, batch_first: Any) -> Tensor:
    """Steps of features, with or without a batch. An unknown input is presumed to have one."""
    need_rank(x := tensor(given), 2, 3)
    if not x.is_open:
        return x
    named = [fresh("batch"), fresh("time")][:: 1 if flag(batch_first) else -1]
    result = x.shaped((*[*named, fresh()][: 3 - len(x.shape)], *x.shape), is_open=False)
    result.is_presumed = True
    return result


def _batch_of(x: Tensor, batch_first: Any) -> tuple[Size, ...]:
    return (x.shape[0 if flag(batch_first) else 1],) if x.rank == 3 else ()


def _need_batch_in_place(x: Tensor, batch_first: Any) -> None:
    time = int(flag(batch_first))
    if (
        x.rank == 3
        and [role_of(each) is Role.BATCH for each in x.shape[:2]] == [not time, bool(time)]
        and x.shape[1 - time] != 1
    ):
        text = f"reads dimension {time} of {x.text} as time, but that is the batch"
        raise MisfitError(Flaw.BATCH_FIRST, text, x, setting=Setting(None, "batch_first", str(not time)))


def _need_state(state: Any, shapes: list[tuple[Size, ...]], x: Tensor) -> None:
    parts = state if isinstance(state, tuple | list) else [state]
    if len(shapes) == 1 and parts is state:
        raise MisfitError(Flaw.CALL, "takes one tensor as its state, but gets a tuple")
    # An unbatched cell unpacks one tensor of two rows.
    if len(shapes) == 2 and len(shapes[0]) > 1 and isinstance(state, Tensor):
        raise MisfitError(Flaw.CALL, "needs a pair of tensors as its state, but gets one", state)
    for part, shape in zip(parts, shapes, strict=False) if len(parts) == len(shapes) else ():
        if isinstance(part, Tensor) and not (x.is_presumed and part.rank == len(shape) - 1):
            need_shape(part, shape, "a state", x)
            if is_whole(part.dtype):
                need_float(part)


def _recurrent(gates: int, input_size: Any, hidden_size: Any, num_layers: Any = 1, *rest: Any, **named: Any) -> Layer:
    names = ["nonlinearity"] * (gates == 1) + ["bias", "batch_first", "dropout", "bidirectional", "proj_size"]
    options = dict(zip(names, rest, strict=False)) | named
    batch_first, is_two_way = options.get("batch_first", False), options.get("bidirectional", False)
    directions = 1 + is_two_way if isinstance(is_two_way, int) else fresh()
    hidden = size(hidden_size)
    given, depth = size(options.get("proj_size", 0)) or hidden, size(num_layers) * directions

    def run(input: Any, hx: Any = None) -> tuple[Any, Any]:
        is_packed = isinstance(input, Record) and input.kind == PACKED
        x = _sequence(input.held if is_packed else input, True if is_packed else batch_first)
        need_features(x, size(input_size), Setting(0, "input_size", ""))
        batch = _batch_of(x, True if is_packed else batch_first)
        states = [(depth, *batch, each) for each in ((given, hidden) if gates == 4 else (given,))]
        if not is_packed:
            _need_batch_in_place(x, batch_first)
        _need_state(hx, states, x)
        output, last = x.shaped((*x.shape[:-1], given * directions)), tuple(map(x.shaped, states))
        output.batch_axis = 1 - flag(batch_first) if x.rank == 3 and not is_packed else None
        output.is_time_major = output.batch_axis == 0
        for each in (output, *last):
            each.is_presumed = x.is_presumed
        return Record(PACKED, output) if is_packed else output, last if gates == 4 else last[0]

    weights: dict[str, tuple[Size, ...]] = {}
    counted = num_layers if isinstance(num_layers, int) and isinstance(directions, int) else 0
    for index, suffix in ((index, suffix) for index in range(min(counted, 32)) for suffix in ("", "_reverse")):
        if is_two_way or not suffix:
            shapes = {"weight_ih": (given * directions if index else size(input_size),), "weight_hh": (given,)}
            shapes |= {"bias_ih": (), "bias_hh": ()} if options.get("bias", True) else {}  # type: ignore[dict-item]
            weights |= {f"{name}_l{index}{suffix}": (gates * hidden, *each) for name, each in shapes.items()}
    return Layer(run, weights if counted and given is hidden else {"": (fresh(),)}, is_strict=True)


def _cell(gates: int, input_size: Any, hidden_size: Any, bias: Any = True, *_: Any, **__: Any) -> Layer:
    hidden = size(hidden_size)

    def run(input: Any, hx: Any = None) -> Any:
        need_rank(x := tensor(input), 1, 2)
        need_features(x, size(input_size), Setting(0, "input_size", ""))
        shape = (*x.shape[:-1], hidden)
        if not x.is_open:
            _need_state(hx, [shape] * (2 if gates == 4 else 1), x)
        return (x.shaped(shape), x.shaped(shape)) if gates == 4 else x.shaped(shape)

    rows = gates * hidden
    biases: dict[str, tuple[Size, ...]] = {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
    return Layer(run, {"weight_ih": (rows, size(input_size)), "weight_hh": (rows, hidden), **biases}, is_strict=True)


for _name, _gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    layer(_name)(partial(_recurrent, _gates))
    layer(f"{_name}Cell")(partial(_cell, _gates))


@declare("pack_padded_sequence", "torch.nn.utils.rnn")
def _pack(input: Any, lengths: Any, batch_first: Any = False, enforce_sorted: Any = True) -> Record:
    is_listed = isinstance(lengths, tuple | list) and all(isinstance(each, int) for each in lengths)
    if is_listed and enforce_sorted is True and list(lengths) != sorted(lengths, reverse=True):
        raise MisfitError(Flaw.CALL, "needs falling lengths, unless it gets `enforce_sorted=False`")
    x = tensor(input)
    if x.rank not in (None, 3):
        raise UnsureError
    x = with_rank(x, 3)
    if is_listed or isinstance(lengths, Tensor):
        need_shape(Tensor((len(lengths),)) if is_listed else lengths, _batch_of(x, batch_first), "lengths", x)
    return Record(PACKED, x.shaped((*_batch_of(x, batch_first), fresh("time"), x.shape[2])))


declare("pack_sequence", "torch.nn.utils.rnn")(lambda *_, **__: Record(PACKED, anything()))


@declare("pad_packed_sequence", "torch.nn.utils.rnn")
def _unpack(
    sequence: Any, batch_first: Any = False, *_: Any, total_length: Any = None, **__: Any
) -> tuple[Tensor, Tensor]:
    if not isinstance(sequence, Record):
        raise UnsureError
    x = with_rank(sequence.held, 3)
    leading = x.shape[0], fresh("time") if total_length is None else size(total_length)
    return x.shaped((*leading[:: 1 if flag(batch_first) else -1], x.shape[2])), Tensor(x.shape[:1], "int64")


def _need_one_batch(query: Tensor, key: Tensor, batch_first: Any) -> None:
    if query.rank == key.rank == 3 and not (query.is_presumed or key.is_presumed):
        at = 1 - flag(batch_first)
        text = f"reads dimension {at} as the batch, but gets {query.text} and {key.text}"
        need_same(query.shape[at], key.shape[at], lambda: text, query, key)


def _need_masks(query: Tensor, key: Tensor, batch_first: Any, **masks: Any) -> None:
    """Takes the attention mask and the padding mask, under their names."""
    (attention, pairs), (padding, keys) = masks.items()
    if query.rank == key.rank == 3:
        time = int(flag(batch_first))
        if isinstance(pairs, Tensor) and pairs.rank == 2:
            need_shape(pairs, (query.shape[time], key.shape[time]), f"`{attention}`", query)
        if isinstance(keys, Tensor) and not query.is_presumed:
            need_shape(keys, (key.shape[1 - time], key.shape[time]), f"`{padding}`", query)
    for name, mask in masks.items():
        need_meaning(mask, Meaning.IGNORE, name)


@layer("MultiheadAttention")
def _attention(embed_dim: Any, num_heads: Any, *rest: Any, **named: Any) -> Layer:
    names = ("dropout", "bias", "add_bias_kv", "add_zero_attn", "kdim", "vdim", "batch_first")
    options, width = dict(zip(names, rest, strict=False)) | named, size(embed_dim)
    batch_first = options.get("batch_first", False)
    need_multiple(embed_dim, num_heads, "features", "heads")

    def run(
        query: Any, key: Any, value: Any, key_padding_mask: Any = None, need_weights: Any = True,
        attn_mask: Any = None, average_attn_weights: Any = True, is_causal: Any = False,
    ) -> tuple[Tensor, Any]:  # fmt: skip
        q = _sequence(query, batch_first)
        k = q if key is query else _sequence(key, batch_first)
        need_features(q, width, Setting(0, "embed_dim", ""))
        _need_one_batch(q, k, batch_first)
        need_features(k, size(options.get("kdim") or width), Setting(None, "kdim", ""))
        _need_batch_in_place(q, batch_first)
        _need_masks(q, k, batch_first, attn_mask=attn_mask, key_padding_mask=key_padding_mask)
        output, time = q.shaped((*q.shape[:-1], width)), int(flag(batch_first) and q.rank == 3)
        output.is_presumed = q.is_presumed
        if need_weights is not True or options.get("add_bias_kv") or options.get("add_zero_attn") or q.rank != k.rank:
            return output, None if need_weights is False else Unknown()
        heads = () if flag(average_attn_weights) else (size(num_heads),)
        return output, q.shaped((*_batch_of(q, batch_first), *heads, q.shape[time], k.shape[time]))

    is_plain = options.get("bias", True) is True and not any(options.get(each) for each in names[2:6])
    weights: dict[str, tuple[Size, ...]] = {"in_proj_weight": (3 * width, width), "in_proj_bias": (3 * width,)}
    return Layer(run, weights | {"": (width + 1, width) if is_plain else (fresh(),)}, is_strict=True)


def _block(d_model: Any, batch_first: Any, given: Any) -> Tensor:
    x = _sequence(given, batch_first)
    need_features(x, size(d_model), Setting(0, "d_model", ""))
    _need_batch_in_place(x, batch_first)
    result = x.shaped((*x.shape[:-1], size(d_model)))
    result.is_presumed = x.is_presumed
    return result


def _transformer_layer(run: Any, weights: Size | None = None) -> Layer:
    return Layer(run, {"": (weights or fresh(),)}, is_strict=True)


@layer("TransformerEncoderLayer")
def _encoder_layer(d_model: Any, nhead: Any, *rest: Any, batch_first: Any = False, **_: Any) -> Layer:
    batch_first = rest[4] if len(rest) > 4 else batch_first
    need_multiple(d_model, nhead, "features", "heads")

    def run(src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = False) -> Tensor:
        x = _block(d_model, batch_first, src)
        _need_masks(x, x, batch_first, src_mask=src_mask, src_key_padding_mask=src_key_padding_mask)
        return x

    return _transformer_layer(run)


@layer("TransformerDecoderLayer")
def _decoder_layer(d_model: Any, nhead: Any, *rest: Any, batch_first: Any = False, **_: Any) -> Layer:
    batch_first = rest[4] if len(rest) > 4 else batch_first
    need_multiple(d_model, nhead, "features", "heads")

    def run(
        tgt: Any, memory: Any, tgt_mask: Any = None, memory_mask: Any = None, tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None, *_: Any, **__: Any,
    ) -> Tensor:  # fmt: skip
        x, seen = _block(d_model, batch_first, tgt), _block(d_model, batch_first, memory)
        _need_one_batch(x, seen, batch_first)
        _need_masks(x, x, batch_first, tgt_mask=tgt_mask, tgt_key_padding_mask=tgt_key_padding_mask)
        _need_masks(x, seen, batch_first, memory_mask=memory_mask, memory_key_padding_mask=memory_key_padding_mask)
        return x

    return _transformer_layer(run)


@layer("TransformerEncoder")
def _encoder(encoder_layer: Any, *_: Any, **__: Any) -> Layer:
    if not isinstance(encoder_layer, Layer):
        raise UnsureError
    return _transformer_layer(lambda src, mask=None, *given, **named: encoder_layer.run(src, mask, *given, **named))


@layer("TransformerDecoder")
def _decoder(decoder_layer: Any, *_: Any, **__: Any) -> Layer:
    if not isinstance(decoder_layer, Layer):
        raise UnsureError
    return _transformer_layer(decoder_layer.run)


@layer("Transformer")
def _transformer(d_model: Any = 512, nhead: Any = 8, *rest: Any, batch_first: Any = False, **named: Any) -> Layer:
    if len(rest) > 5 or named.get("custom_encoder") or named.get("custom_decoder"):
        raise UnsureError
    encoder, decoder = (each(d_model, nhead, batch_first=batch_first) for each in (_encoder_layer, _decoder_layer))

    def run(
        src: Any, tgt: Any, src_mask: Any = None, tgt_mask: Any = None, memory_mask: Any = None,
        src_key_padding_mask: Any = None, *given: Any, **options: Any,
    ) -> Any:  # fmt: skip
        return decoder.run(
            tgt, encoder.run(src, src_mask, src_key_padding_mask), tgt_mask, memory_mask, *given, **options
        )

    return _transformer_layer(run)


@declare("generate_square_subsequent_mask", "torch.nn.Transformer")
def _causal_mask(sz: Any, device: Any = None) -> Tensor:
    return Tensor((size(sz),) * 2, "float32")
