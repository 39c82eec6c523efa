"""Reads from a loss's autograd graph whether it is a mean or a sum over its batch."""

import math
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

_MEAN, _SUM = 1, 2  # torch's numbers for `reduction`
_SAME_VALUE = {"Neg", "ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze"}
# What a penalty on the weights is made of.
_OF_PENALTIES = _SAME_VALUE | {"Add", "Sub", "Mul", "Div", "Pow", "Abs", "Sqrt", "Sum", "Mean", "Cat", "Stack"}
_OF_PENALTIES |= {"Norm", "LinalgVectorNorm", "Dot"}
_ELEMENTWISE = _SAME_VALUE | {"Add", "Sub", "Rsub", "Mul", "Div", "Pow", "Abs", "Sqrt", "Log", "Exp", "Xlogy", "Clamp"}
_DEPTH_OF_ROW_LOSS = 8  # the most operations between taking a row out of a batch and that row's loss


@dataclass(frozen=True)
class Term:
    """One mean or sum that a loss adds up.

    Attributes:
        node: The autograd node that reduces, or the last that was understood.
        is_sum: Whether it adds up its values. Whatever is not seen to is taken for a mean.
        multipliers, divisors: The constants that are applied to it, as tensors or numbers.
        is_linear: Whether nothing else is applied to it.
        is_loop: Whether it stands for one term for each row, which Python code has added up.
    """

    node: Any
    is_sum: bool = False
    multipliers: tuple[Any, ...] = ()
    divisors: tuple[Any, ...] = ()
    is_linear: bool = True
    is_loop: bool = False

    @property
    def form(self) -> tuple[Any, ...]:
        """All that can be told of it without waiting for the device. None stands for a constant that lies there."""
        sides = self.multipliers, self.divisors
        constants = (tuple(None if isinstance(each, Tensor) else each for each in side) for side in sides)
        return _name(self.node), self.is_sum, self.is_linear, self.is_loop, self.has_class_weights, *constants

    @property
    def is_compiled(self) -> bool:
        """Whether ``torch.compile`` hides what it is."""
        return _name(self.node) == "CompiledFunction"

    @property
    def is_cross_entropy(self) -> bool:
        """Whether it is one over class numbers, which leaves out labels of -100."""
        return _name(self.node).startswith("NllLoss")

    @property
    def has_class_weights(self) -> bool:
        return self.is_cross_entropy and self.node._saved_weight is not None

    @property
    def is_bare(self) -> bool:
        return self.is_linear and all(abs(float(each)) == 1 for each in self.multipliers + self.divisors)

    def is_divided_by(self, count: float) -> bool:
        inverses = [1 / float(each) for each in self.multipliers if float(each)]
        return any(is_about(float(each), count) for each in (*self.divisors, *inverses))

    def is_multiplied_by(self, count: float) -> bool:
        return self.is_linear and any(is_about(float(each), count) for each in self.multipliers)

    def covers(self, rows: int) -> bool:
        """Whether what it reduces has a line for each of so many rows."""
        return any(_shape(*edge)[:1] == (rows,) for edge in _inputs(self.node))

    def is_mean_of_sums(self, shapes: Container[tuple[int, ...]]) -> bool:
        """Whether it sums each line of a tensor with one of these shapes, and takes the mean of the lines."""
        if _name(self.node) != "Mean":
            return False
        below = next((each for each in _chain(self.node)[1:] if _name(each) not in _SAME_VALUE), None)
        return below is not None and _name(below) == "Sum" and _shape(*_inputs(below)[0]) in shapes

    @property
    def sums_averages(self) -> bool:
        """Whether its values are averages over the batch already, as in the loss that balances a model's experts."""
        pending, seen = [(node, False) for node, _ in _inputs(self.node)], set()
        while pending:
            node, is_divided = step = pending.pop()
            name = _name(node)
            is_average = name == "Mean" or (name == "Sum" and is_divided)
            if step in seen or (is_average and 0 in getattr(node, "_saved_dim", ())):
                continue
            if name not in _ELEMENTWISE:
                return False
            seen.add(step)
            pending += [(child, is_divided or name == "Div") for child, _ in _inputs(node)]
        return True


def is_about(value: float, count: float) -> bool:
    """A count may have been rounded to bfloat16, or have an epsilon added."""
    return math.isclose(abs(value), count, rel_tol=2**-8)


def terms_of(loss: Tensor, rows: int) -> list[Term]:
    """The terms of the loss of a batch with so many rows, without any penalty on the weights alone."""
    found, pending = [], [(Term(loss.grad_fn), loss.output_nr)]
    while pending:
        term, output = pending.pop()
        if below := list(_parts(term, output, rows)):
            pending += below
        elif term.node is not None:
            found.append(replace(term, is_sum=term.is_sum or _reduction(term.node) == _SUM))
    return _with_loops([term for term in found if not _is_of_weights(term.node)] or found, rows)


def _with_loops(terms: list[Term], rows: int) -> list[Term]:
    """Join the terms that a loop over the rows has made, such as ``sum(losses)``, into one sum."""
    if not 1 < rows <= len(terms):
        return terms
    by_tensor: dict[Any, list[Term]] = {}
    for term in terms:
        by_tensor.setdefault(_tensor_of_row(term.node, rows), []).append(term)
    joined = []
    for tensor, group in by_tensor.items():
        is_loop = tensor is not None and not len(group) % rows
        joined += [replace(group[0], is_sum=True, is_loop=True)] if is_loop else group
    return joined


def _tensor_of_row(node: Any, rows: int) -> tuple[Any, int] | None:
    """The tensor with a line for each row, one of which a node is computed from; or None."""
    for each in _chain(node):
        if _name(each) in ("Select", "Unbind") and each._saved_dim == 0:
            (edge,) = _inputs(each)
            return edge if _shape(*edge)[0] == rows and _name(edge[0]) not in ("Stack", "Mean") else None
    return None


def _chain(node: Any) -> list[Any]:
    """A node and the first few below it, for as long as each has one input."""
    nodes = [node]
    while len(nodes) < _DEPTH_OF_ROW_LOSS and len(edges := _inputs(nodes[-1])) == 1:
        nodes.append(edges[0][0])
    return nodes


def _parts(term: Term, output: int, rows: int) -> Iterator[tuple[Term, int]]:
    """The next nodes on the way from the loss to its reductions, each with the number of its output."""
    node, name = term.node, _name(term.node)
    if node is None or _reduction(node) == _MEAN:
        return
    edges = _inputs(node)
    if name == "_DDPSink":
        edges = [node.next_functions[output]]
    elif name in ("Sum", "Nansum", "Dot"):
        yield from _under_sum(term, rows)
        return
    elif name in ("Mul", "Div") and (scaled := _scaled(term)) is not None:
        term = scaled
    elif _reduction(node) == _SUM or name == "CompiledFunction" or any(math.prod(_shape(*e)) > 1 for e in edges):
        return
    elif name not in _SAME_VALUE | {"Add", "Sub", "Stack"}:
        term = replace(term, is_linear=False)
    yield from ((replace(term, node=child), number) for child, number in edges)


def _under_sum(term: Term, rows: int) -> Iterator[tuple[Term, int]]:
    """A sum may add up whole losses, or means over the batch, or values that are already divided."""
    if term.is_sum:
        return
    inner = term
    while len(edges := _inputs(inner.node)) == 1:
        inner = replace(inner, node=edges[0][0])
        name, shape = _name(inner.node), _shape(*edges[0])
        is_stack_of_losses = name == "Stack" and len(shape) == 1 and (shape[0] != rows or _spans_rows(inner.node, rows))
        if is_stack_of_losses or (name == "Mean" and 0 in getattr(inner.node, "_saved_dim", (0,))):
            yield inner, 0
            return
        if name in ("Mul", "Div"):
            inner = _scaled(inner) or inner
        elif name not in _SAME_VALUE | {"Sum"}:
            break
    yield replace(inner, node=term.node, is_sum=True), 0


def _spans_rows(stack: Any, rows: int) -> bool:
    """Whether what is stacked are means over the batch, which are as many as its rows only by chance."""
    return rows > 1 and all(
        _reduction(node) == _MEAN and Term(node).covers(rows) and _tensor_of_row(node, rows) is None
        for node, _ in _inputs(stack)
    )


def _scaled(term: Term) -> Term | None:
    """The term with the constant of a product or a quotient, or None if that has no single number in it."""
    node = term.node
    first, second = (*(child for child, _ in node.next_functions), None)[:2]
    divides = _name(node) == "Div"
    if second is not None and (divides or first is not None):
        return None
    constant = node._saved_other if second is None else node._saved_self
    if isinstance(constant, Tensor) and constant.numel() != 1:
        return None
    if divides:
        return replace(term, divisors=(*term.divisors, constant))
    return replace(term, multipliers=(*term.multipliers, constant))


def _is_of_weights(node: Any) -> bool:
    """Whether a node is computed from parameters alone, none of which is spread over the rows of a batch."""
    pending = [(node, 0)]
    while pending:
        node, output = pending.pop()
        if _name(node) == "AccumulateGrad":
            continue
        edges = _inputs(node)
        if _name(node) not in _OF_PENALTIES:
            return False
        if math.prod(_shape(node, output)) > sum(math.prod(_shape(*edge)) for edge in edges):
            return False
        pending += edges
    return True


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _reduction(node: Any) -> int | None:
    return _MEAN if _name(node) == "Mean" else getattr(node, "_saved_reduction", None)


def _inputs(node: Any) -> list[tuple[Any, int]]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _shape(node: Any, output: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[output].shape)
