"""wav2vec2 as transformers has it. Its reference is fairseq."""

import copy

import torch
from transformers import Wav2Vec2ForCTC


def convert(weights):
    config, state = weights
    config = copy.deepcopy(config)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        model = Wav2Vec2ForCTC(config)
    model.load_state_dict({name: value.clone() for name, value in state.items()}, assign=True)
    return model.eval()
