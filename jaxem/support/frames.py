"""The labels of data frames, which are lost when they become arrays and so are checked first."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax

from jaxem.support.errors import DataError, ModelError

Columns = tuple[tuple[str, tuple[Any, ...]], ...]
"""For each frame with named columns: where it stands among the arguments, and those names."""


def _names(leaf: Any) -> tuple[Any, ...]:
    """A frame's columns; none if they only count from 0."""
    names = tuple(leaf.columns) if hasattr(leaf, "to_numpy") and hasattr(leaf, "columns") else ()
    return () if names == tuple(range(len(names))) else names


def _is_numbers(value: Any) -> bool:
    """A list of numbers can be long, and holds no frame."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _place(function: Callable[..., Any], path: Any) -> str:
    """An argument's name, whether it was passed by position or by keyword."""
    if path[0].idx == 1:
        return f"{path[1].key}{jax.tree_util.keystr(path[2:])}"
    declared = inspect.signature(function).parameters.values()
    names = [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
    name = names[path[1].idx] if path[1].idx < len(names) else path[1].idx
    return f"{name}{jax.tree_util.keystr(path[2:])}"


def columns_of(function: Callable[..., Any], args: Any, kwargs: Any) -> Columns:
    leaves = jax.tree.leaves_with_path((args, kwargs), _is_numbers)
    return tuple((_place(function, path), _names(leaf)) for path, leaf in leaves if _names(leaf))


def in_fitted_order(function: Callable[..., Any], args: Any, kwargs: Any, fitted: Columns) -> Any:
    """The arguments, with each frame cut to the columns that were fitted in its place."""

    def matched(path: Any, leaf: Any) -> Any:
        names = _names(leaf)
        wanted = dict(fitted).get(_place(function, path), names) if names else names
        if wanted == names:
            return leaf
        absent = [name for name in wanted if name not in names]
        if absent or len(set(names)) < len(names):
            cause = f"lacks {absent}" if absent else "repeats a name"
            raise DataError(
                f"The frame given as {_place(function, path)!r} {cause}, but the fit was made with "
                f"the columns {list(wanted)}. Rename its columns, or pass an array in that order."
            )
        return leaf[list(wanted)]

    given = args, kwargs
    return jax.tree.map_with_path(matched, given, is_leaf=_is_numbers) if fitted else given


def require_one_row_order(arguments: Any) -> None:
    """pandas would line such rows up by label, and arrays by position."""
    leaves = jax.tree.leaves(arguments, _is_numbers)
    indexes = [leaf.index for leaf in leaves if hasattr(leaf, "iloc")]
    for i, index in enumerate(indexes):
        for other in (other for other in indexes[:i] if len(other) == len(index)):
            if not index.equals(other) and index.isin(other).all() and other.isin(index).all():
                raise DataError(
                    "Two pandas arguments have the same index in different orders, so their rows "
                    "do not line up. Use `b.loc[a.index]`, or `to_numpy()` to pair them by place."
                )


@contextmanager
def frame_hint(columns: Columns) -> Iterator[None]:
    """Explains the failure of a model that takes an array for the frame that it was."""
    try:
        yield
    except ModelError as error:
        cause = str(error.__cause__)
        for place, names in columns:
            by_name = isinstance(error.__cause__, TypeError | IndexError) and "str" in cause
            if by_name or isinstance(error.__cause__, AttributeError):
                raise ModelError(
                    f"The model reads {place!r} as a data frame, but is given it as an array, with "
                    f"no column names such as {names[0]!r}. Pass `dict(frame)` to keep them, or "
                    "each column as an argument of its own."
                ) from error.__cause__
        raise
