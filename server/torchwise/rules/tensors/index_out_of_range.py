from __future__ import annotations

from collections.abc import Iterator

from torchwise.flow.ir.certainty import Certainty
from torchwise.flow.ir.definitions import Function
from torchwise.flow.ir.values import Attr, Call, Const, Statement
from torchwise.flow.resolve import kinds, sources
from torchwise.flow.resolve.constants import is_same_expression
from torchwise.flow.resolve.names import is_mentioned
from torchwise.rules.misfits import misfits
from torchwise.rules.rule import Finding, Related, Severity, quote, rule
from torchwise.spec.libraries.transformers import ADDING_TOKENS, RESIZING, USUAL_TOKENS
from torchwise.spec.shapes.faults import Flaw


@rule(Severity.ERROR, on=ADDING_TOKENS)
def index_out_of_range(subject: Call | Function | Statement) -> Iterator[Finding]:
    """Labels or token ids exceed the number of classes, or the rows of an embedding.

    ## Why it matters
    Classes and rows are numbered from 0. On the CPU a higher value raises IndexError. On a GPU it triggers a device-
    side assert, which is reported at some later, innocent line. Tokens that are added to a tokenizer need
    `resize_token_embeddings(len(tokenizer))` afterwards.

    ## Example
    ```python
    scores = torch.randn(4, 3)
    loss = F.cross_entropy(scores, torch.tensor([1, 2, 3, 1]))
    ```

    ## Instead
    ```python
    scores = torch.randn(4, 3)
    loss = F.cross_entropy(scores, torch.tensor([1, 2, 3, 1]) - 1)
    ```

    ## When to ignore
    When code that we cannot see filters or renumbers the values in place. The finding about added tokens is a
    warning, since a vocabulary may hold them already, and some models have spare rows.
    """
    return _unmatched_tokens(subject) if isinstance(subject, Call) else misfits(subject, Flaw.INDEX)


def _unmatched_tokens(adding: Call) -> Iterator[Finding]:
    given = [each for argument in adding.args[:1] for each in sources.local_sources(argument)]
    tokens = [each for source in given for each in getattr(source.value, "items", [source.value])]
    words = (part.value for each in tokens for part in each.walk() if isinstance(part, Const))
    if adding.receiver is None or not any(isinstance(each, str) and each not in USUAL_TOKENS for each in words):
        return
    body = adding.function.body
    resizes = [each.parent for each in body.attributes_named(RESIZING) if isinstance(each.parent, Call)]
    if resizes:
        is_stale = adding.function.module.mentioning(RESIZING) == [adding.function.root]
        is_stale = is_stale and not adding.loops() and all(_misses(each, adding) for each in resizes)
        others = [Related(resizes[-1], "This size does not count them", is_witness=False)]
        counts = (each for argument in resizes[-1].args[:1] for each in sources.local_sources(argument))
        others += (Related(each, "It is taken here", is_witness=False) for each in counts)
    else:
        models = [each for each in body.calls_near(adding) if _loads_model(each)]
        is_stale = len(models) == 1 and not is_mentioned(RESIZING)
        others = [Related(each, "The model is loaded here", is_witness=False) for each in models]
    if is_stale:
        message = f"{quote(adding.func)} makes ids that the model's embedding has no rows for"
        yield Finding(adding, f"{message}; call `{RESIZING}` with the new length", others, certainty=Certainty.PRESUMED)


def _loads_model(call: Call) -> bool:
    is_loading = call.name == "from_pretrained" and not {"vocab_size", "config", "**"} & call.keywords.keys()
    return is_loading and kinds.is_module(call)


def _misses(resize: Call, adding: Call) -> bool:
    """Its size is the tokenizer's length from before, or `vocab_size`, which leaves added tokens out."""
    sizes = [each.value for argument in resize.args[:1] for each in sources.local_sources(argument)]
    size = sizes[0] if len(sizes) == 1 and len(resize.arguments) == 1 else None
    if isinstance(size, Attr) and size.name == "vocab_size" and adding.receiver:
        return is_same_expression(size.base, adding.receiver)
    is_length = isinstance(size, Call) and size.name == "len" and size.function is adding.function
    return is_length and size is not None and size.order < adding.order
