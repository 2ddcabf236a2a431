"""A node of an ONNX graph, whose parts are read when they are asked for."""

from __future__ import annotations

from typing import BinaryIO, NamedTuple

from .protobuf import ByteSpan, Message, message, messages, spans_of, text, texts

# The numbers of the fields, from onnx.proto: of a node, and of an attribute.
_INPUT, _OUTPUT, _OPERATOR, _ATTRIBUTE, _DOMAIN = 1, 2, 4, 5, 7
_NAME, _SUBGRAPHS = 1, (6, 11)


class OnnxNode(NamedTuple):
    file: BinaryIO
    fields: Message
    operator: str

    @classmethod
    def at(cls, file: BinaryIO, span: ByteSpan) -> OnnxNode:
        fields = message(file, span)
        return cls(file, fields, text(file, fields[_OPERATOR]))

    def domain(self) -> str:
        return text(self.file, self.fields[_DOMAIN])

    def inputs(self) -> list[str]:
        return texts(self.file, self.fields[_INPUT])

    def outputs(self) -> list[str]:
        return texts(self.file, self.fields[_OUTPUT])

    def attributes(self) -> list[Message]:
        return list(messages(self.file, self.fields[_ATTRIBUTE]))


def attribute_name(file: BinaryIO, attribute: Message) -> str:
    return text(file, attribute[_NAME])


def subgraphs(attribute: Message) -> list[ByteSpan]:
    return spans_of(attribute, *_SUBGRAPHS)
