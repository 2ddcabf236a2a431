"""Reads a pickle as inert data.

Nothing that a pickle names is imported or called: a call or an instance becomes a `Call` that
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
class Call:
    """A global (`args` is None), or what calling one would have made."""

    name: str
    args: Any = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)


PERSISTENT = "<persistent id>"

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_SET": list, "EMPTY_DICT": dict}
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
        stack = self.stack
        if op in ("BINPUT", "LONG_BINPUT", "PUT"):
            self.memo[argument] = stack[-1]
        elif op in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self.memo[argument])
        elif op == "MEMOIZE":
            self.memo[len(self.memo)] = stack[-1]
        elif op == "MARK":
            self.marks.append(len(stack))
        elif op in ("POP", "POP_MARK"):
            self._take(1 if op == "POP" else None)
        elif op in ("SETITEM", "SETITEMS"):
            flat = self._take(2 if op == "SETITEM" else None)
            (stack[-1].items if isinstance(stack[-1], Call) else stack[-1]).update(_pairs(flat))
        elif op in ("APPEND", "APPENDS", "ADDITEMS"):
            added = self._take(1 if op == "APPEND" else None)
            if isinstance(stack[-1], Call):
                stack[-1].items.update(enumerate(added, len(stack[-1].items)))
            else:
                stack[-1].extend(added)
        elif op == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif op not in ("PROTO", "FRAME", "STOP"):
            stack.append(self._value(op, argument))

    def _value(self, op: str, argument: Any) -> Any:
        if op in _LITERALS:
            return argument
        if op in _CONSTANTS:
            return _CONSTANTS[op]
        if op in _EMPTY:
            return _EMPTY[op]()
        if op.startswith("TUPLE"):
            return tuple(self._take(int(op[5:]) if op[5:] else None))
        if op in ("LIST", "FROZENSET"):
            return self._take(None)
        if op == "DICT":
            return _pairs(self._take(None))
        if op == "GLOBAL":
            return Call(argument.replace(" ", "."))
        if op == "STACK_GLOBAL":
            name = ".".join(self._take(2))
            check_name(len(name))
            return Call(sys.intern(name))  # one copy, however often the memo supplies its parts
        if op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            return self._call(*self._take(3 if op == "NEWOBJ_EX" else 2)[:2])
        if op == "BINPERSID":
            saved = self.stack.pop()  # the legacy format also files a module's class this way
            return saved[1] if saved[0] == "module" else Call(PERSISTENT, saved)
        raise Damaged(f"its pickle uses {op}, which torch.save does not write")

    def _take(self, count: int | None) -> list[Any]:
        start = self.marks.pop() if count is None else len(self.stack) - count
        if not 0 <= start <= len(self.stack):
            raise ValueError("the pickle's stack is empty")
        taken = self.stack[start:]
        del self.stack[start:]
        return taken

    def _call(self, function: Call, args: Any) -> Call | bytes:
        """The memo can supply the same large argument any number of times, at two bytes each."""
        if function.name == "_codecs.encode" and args[1:] == ("latin1",):  # before protocol 3
            text = args[0]
            if not isinstance(text, str):
                raise ValueError("the pickle encodes what is not text")
            if text not in self.encoded:
                self.encoded[text] = text.encode("latin1")
            return self.encoded[text]
        if function.name in ("__builtin__.bytes", "builtins.bytes") and not args:
            return b""
        made = Call(function.name, args)
        if function.name == "collections.OrderedDict" and args:  # Python 2 passes the items here
            self.budget.spend(len(args[0]))
            flat = [part for key, value in args[0] for part in (key, value)]
            made.args, made.items = (), _pairs(flat)
        return made


def _pairs(flat: list[Any]) -> dict[Any, Any]:
    # Other keys get a stand-in: hashing a deeply nested tuple would overflow the C stack.
    return {
        key if isinstance(key, (str, int, float, Call)) else Call("<key>"): value
        for key, value in zip(flat[::2], flat[1::2], strict=True)
    }
