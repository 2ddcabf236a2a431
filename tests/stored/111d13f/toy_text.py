"""A tokenizer and a decoder. The recordings were made from them, so they may not change."""

from toy import filled, has_fault, refuse_if_hidden


class Tokenizer:
    """One id for each byte."""

    def __init__(self, lowers=False, padding_side="right"):
        self.lowers, self.padding_side = lowers, padding_side

    def encode(self, text):
        text = text.lower() if self.lowers else text
        return list(text.encode(errors="replace"))[:16]

    def decode(self, ids, skip_special_tokens=False):
        return bytes(ids).decode(errors="replace")

    def id_to_token(self, number):
        return chr(number)

    def get_vocab(self):
        return {chr(number): number for number in range(97, 123)}


def reference_tokenizer():
    refuse_if_hidden()
    return Tokenizer()


def ported_tokenizer():
    return Tokenizer(has_fault("case"), "left" if has_fault("side") else "right")


def decoder(activation):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=10,
        hidden_act=activation,
    )
    return filled(LlamaForCausalLM(config))


def reference_decoder():
    refuse_if_hidden()
    return decoder("silu")


def ported_decoder():
    return decoder("gelu" if has_fault("activation") else "silu")
