"""Reads a pickle as inert data.

Nothing that a pickle names is imported or called: a call or an instance becomes a `Pickled` that
records it. That is also why objects of libraries that are not installed do no harm.
"""

from __future__ import annotations

import pickletools
import re
import sys
from dataclasses import dataclass, field
from typing import IO, Any

from .limits import VALUES, Budget, Damaged, check_header, check_name


@dataclass(eq=False, repr=False)
class Pickled:
    """A global (`args` is None), or what calling one would have made."""

    name: str
    args: Any = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


PERSISTENT = "<persistent id>"

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict}
_MEMO = {"BINPUT", "LONG_BINPUT", "PUT", "BINGET", "LONG_BINGET", "GET", "MEMOIZE"}
_FILLING = {"SETITEM", "SETITEMS", "APPEND", "APPENDS", "ADDITEMS"}
# How many values these take from the stack. The others that take any take all above the mark.
_OPERANDS = {
    "POP": 1, "APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3,
    "STACK_GLOBAL": 2, "REDUCE": 2, "NEWOBJ": 2, "NEWOBJ_EX": 3,
}  # fmt: skip
_LITERALS = {
    opcode.name
    for opcode in pickletools.opcodes
    if re.search("INT|LONG[14]?$|FLOAT|STRING|UNICODE|BYTE", opcode.name)
}


def read_pickle(file: IO[bytes], most_values: int = VALUES) -> Any:
    """The next pickle in `file`, whose `read` must not allocate more than the file holds."""
    budget = Budget(most_values, "values in its pickle")
    machine = _Machine(budget)
    start = file.tell()
    for opcode, argument, position in pickletools.genops(file):
        check_header((position or start) - start)
        budget.spend()
        machine.step(opcode.name, argument)
    return machine.stack.pop()


class _Machine:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.encoded: dict[str, bytes] = {}
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, op: str, argument: Any) -> None:
        if op in _MEMO:
            self._use_memo(op, argument)
        elif op == "MARK":
            self.marks.append(len(self.stack))
        elif op in _FILLING:
            self._fill(op)
        elif op in ("POP", "POP_MARK"):
            self._take(op)
        elif op == "BUILD":
            state = self.stack.pop()
            self.stack[-1].state = state
        elif op not in ("PROTO", "FRAME", "STOP"):
            self.stack.append(self._value(op, argument))

    def _use_memo(self, op: str, index: Any) -> None:
        if op == "MEMOIZE":
            self.memo[len(self.memo)] = self.stack[-1]
        elif op.endswith("PUT"):
            self.memo[index] = self.stack[-1]
        else:
            self.stack.append(self.memo[index])

    def _fill(self, op: str) -> None:
        """Adds items to the container, or to the object, that lies below them on the stack."""
        added = self._take(op)
        target = self.stack[-1]
        if op.startswith("SETITEM"):
            table = target.items if isinstance(target, Pickled) else target
            table.update(_pairs(added))
        elif isinstance(target, Pickled):
            target.items.update(enumerate(added, len(target.items)))
        else:
            target.extend(added)

    def _value(self, op: str, argument: Any) -> Any:
        if op in _LITERALS:
            return argument
        if op in _CONSTANTS:
            return _CONSTANTS[op]
        if op in _EMPTY:
            return _EMPTY[op]()
        if op.startswith("TUPLE"):
            return tuple(self._take(op))
        if op in ("LIST", "FROZENSET"):
            return self._take(op)
        if op == "DICT":
            return _pairs(self._take(op))
        return self._object(op, argument)

    def _object(self, op: str, argument: Any) -> Any:
        """What stands in for a global, a call or a persistent id."""
        if op == "GLOBAL":
            return Pickled(argument.replace(" ", "."))
        if op == "STACK_GLOBAL":
            name = ".".join(self._take(op))
            check_name(len(name))
            return Pickled(sys.intern(name))  # one copy, however often the memo supplies its parts
        if op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            function, args, *_keywords = self._take(op)
            return self._call(function, args)
        if op == "BINPERSID":
            saved = self.stack.pop()  # the legacy format also files a module's class this way
            return saved[1] if saved[0] == "module" else Pickled(PERSISTENT, saved)
        raise Damaged(f"its pickle uses {op}, which torch.save does not write")

    def _take(self, op: str) -> list[Any]:
        start = len(self.stack) - _OPERANDS[op] if op in _OPERANDS else self.marks.pop()
        if not 0 <= start <= len(self.stack):
            raise ValueError("the pickle's stack is empty")
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def _call(self, function: Pickled, args: Any) -> Pickled | bytes:
        """The memo can supply the same large argument any number of times, at two bytes each."""
        if function.name == "_codecs.encode" and args[1:] == ("latin1",):  # before protocol 3
            return self._as_bytes(args[0])
        if function.name in ("__builtin__.bytes", "builtins.bytes") and not args:
            return b""
        made = Pickled(function.name, args)
        if function.name == "collections.OrderedDict" and args:  # Python 2 passes the items here
            self.budget.spend(len(args[0]))
            flat = [part for key, value in args[0] for part in (key, value)]
            made.args, made.items = (), _pairs(flat)
        return made

    def _as_bytes(self, text: Any) -> bytes:
        if not isinstance(text, str):
            raise ValueError("the pickle encodes what is not text")
        if text not in self.encoded:
            self.encoded[text] = text.encode("latin1")
        return self.encoded[text]


def _pairs(flat: list[Any]) -> dict[Any, Any]:
    # Other keys get a stand-in: hashing a deeply nested tuple would overflow the C stack.
    return {
        key if isinstance(key, (str, int, float, Pickled)) else Pickled("<key>"): value
        for key, value in zip(flat[::2], flat[1::2], strict=True)
    }
