"""Classification losses. Scores are laid out as (batch, class, further axes...)."""

from __future__ import annotations

from tensorweld.ir.builder import GraphBuilder
from tensorweld.ir.dtypes import INT64
from tensorweld.ir.graph import Node
from tensorweld.ops.common import require, shaped, widen
from tensorweld.ops.normalization import log_softmax


def negative_log_likelihood(
    builder: GraphBuilder, x: Node, targets: Node, weights: Node | None, *, reduction: str, ignored: int | None
) -> Node:
    """The mean is over the weights of the targets that are not `ignored`."""
    require(builder, x.rank >= 2, "it takes scores of rank 2 or more")
    targets = builder.cast(shaped(builder, targets, (x.shape[0], *x.shape[2:]), "targets"), INT64)
    counted = None if ignored is None else builder.apply("not_equal", targets, ignored)
    classes = targets if counted is None else builder.apply("select", counted, targets, 0)
    losses = builder.apply("neg", widen(builder, builder.gather(x, classes.shape, lambda i: (i[0], classes, *i[1:]))))
    shares = builder.fill(1, losses.dtype, losses.shape)
    if weights is not None:
        weights = builder.cast(shaped(builder, weights, x.shape[1:2], "weights"), losses.dtype)
        shares = builder.gather(weights, classes.shape, lambda _: [classes])
        losses = builder.apply("mul", losses, shares)
    if counted is not None:
        losses, shares = (builder.apply("select", counted, node, 0) for node in (losses, shares))
    if reduction != "none":
        losses, shares = (builder.reduce("sum", node, range(node.rank), keepdims=False) for node in (losses, shares))
    return builder.cast(builder.apply("div", losses, shares) if reduction == "mean" else losses, x.dtype)


def cross_entropy(
    builder: GraphBuilder, x: Node, targets: Node, weights: Node | None, *, reduction: str, ignored: int | None
) -> tuple[Node, Node]:
    """The loss, and the logarithms of the probabilities."""
    logarithms = log_softmax(builder, widen(builder, x), axis=1)
    loss = negative_log_likelihood(builder, logarithms, targets, weights, reduction=reduction, ignored=ignored)
    return builder.cast(loss, x.dtype), builder.cast(logarithms, x.dtype)
