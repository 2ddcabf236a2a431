"""Pairs what each row gives alone with that row's part of what the whole batch gives."""

from __future__ import annotations

from typing import Any

from ... import backends
from ...core.leaves import matches
from ...core.trees import child_path, children, is_frame
from .batches import Batch


class OutputsByRow:
    """`alone` and `in_batch` have the same keys, such as "row 2, states"."""

    def __init__(
        self, batch: Batch, row_outputs: list[Any], batch_output: Any, ignore: tuple[str, ...]
    ) -> None:
        self.alone: dict[str, Any] = {}
        self.in_batch: dict[str, Any] = {}
        self.without_rows: list[str] = []  # the outputs that cannot be split, such as a loss
        self._batch = batch
        self._ignore = ignore
        for row, row_output in enumerate(row_outputs):
            self._pair(row, "", row_output, batch_output)

    def _pair(self, row: int, path: str, alone: Any, whole: Any) -> None:
        """`alone` is the value at `path` for this row by itself, and `whole` for the batch."""
        if matches(path, self._ignore):
            return
        if alone is None and whole is None:
            return
        if backends.is_tensor(alone) and backends.is_tensor(whole):
            self._pair_tensors(row, path, alone, whole)
        elif self._are_tables_of_rows(alone, whole):
            part = whole.iloc[[row]]
            self._add(row, path, alone.reset_index(drop=True), part.reset_index(drop=True))
        elif self._are_lists_of_rows(alone, whole):
            self._add(row, path, alone[0], whole[row])
        else:
            self._pair_items(row, path, alone, whole)

    def _are_tables_of_rows(self, alone: Any, whole: Any) -> bool:
        if not is_frame(alone) or not is_frame(whole):
            return False
        return len(alone) == 1 and len(whole) == self._batch.size

    def _are_lists_of_rows(self, alone: Any, whole: Any) -> bool:
        """In a batch of one, a list of rows cannot be told from a list of one output."""
        if self._batch.size < 2 or not isinstance(whole, list):
            return False
        return len(whole) == self._batch.size and len(children(alone) or {}) == 1

    def _pair_tensors(self, row: int, path: str, alone: Any, whole: Any) -> None:
        tensor = backends.export(alone)
        part = self._batch.part(backends.export(whole), tensor.shape, row)
        if part is None:
            self._skip(path)
        else:
            self._add(row, path, tensor, part)

    def _pair_items(self, row: int, path: str, alone: Any, whole: Any) -> None:
        items_alone = children(alone)
        items_of_batch = children(whole)
        if items_alone is None or items_of_batch is None:
            self._skip(path)
            return
        for key in items_alone | items_of_batch:
            item_path = child_path(path, key)
            if key in items_alone and key in items_of_batch:
                self._pair(row, item_path, items_alone[key], items_of_batch[key])
            elif not matches(item_path, self._ignore):  # the comparison will report that
                self._add(row, item_path, items_alone.get(key), items_of_batch.get(key))

    def _add(self, row: int, path: str, alone: Any, in_batch: Any) -> None:
        name = f"row {row}, {path}" if path else f"row {row}"
        self.alone[name] = alone
        self.in_batch[name] = in_batch

    def _skip(self, path: str) -> None:
        name = path or "the output"
        if name not in self.without_rows:
            self.without_rows.append(name)


def is_of_row(path: str, row: int) -> bool:
    """Whether a path into `alone` or `in_batch` is to an output of this row."""
    return matches(path.partition(",")[0], [f"row {row}"])
