"""Refuse to take items from a container whose iteration gives something other than its rows."""

from collections.abc import Mapping


def is_table(value: object) -> bool:
    """As pandas, Polars and Arrow have. Iterating one gives its columns, or their names."""
    kind = type(value)
    return hasattr(kind, "columns") and hasattr(kind, "shape")


def refuse_table(value: object, subject: str) -> None:
    """``subject`` is the start of a sentence, up to the value's type."""
    if is_table(value):
        raise TypeError(
            f"{subject} a {type(value).__name__}, and iterating that gives its columns, not its "
            "rows. Use a list of the rows, such as pandas' .to_dict('records'), Polars' .rows() or "
            "Arrow's .to_pylist(); or, if you mean the columns, its .columns."
        )


def require_rows(value: object, subject: str) -> None:
    """For a result that is to be split into items, which a model may well give by column."""
    refuse_table(value, subject)
    kind = type(value)
    # Named tuples, and their like in C, such as the (values, indices) of `torch.max`.
    has_fields = isinstance(value, tuple) and (
        hasattr(kind, "_fields") or hasattr(kind, "n_fields")
    )
    if has_fields or isinstance(value, Mapping):
        raise TypeError(
            f"{subject} a {kind.__name__}, and iterating that gives its "
            f"{'fields' if has_fields else 'keys'}, not a value for each item. Use a list of the "
            "items: zip() its columns, or put it in a list if it is one item."
        )
