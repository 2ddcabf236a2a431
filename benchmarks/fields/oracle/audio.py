"""What users do with recognisers of speech."""

from __future__ import annotations

import itertools
from pathlib import Path

import transformers

from benchmarks.fields.oracle.effects import Results
from benchmarks.fields.oracle.samples import PROMPTS, RATE, random_ids, sound, sounds
from benchmarks.fields.oracle.tasks import FEW_TOKENS, generated, use_named_class
from benchmarks.fields.oracle.tokenizing import use_tokenizer

AS_TENSORS = {"sampling_rate": RATE, "return_tensors": "pt"}
RECOGNITION = "automatic-speech-recognition"


def use_feature_extractor(extractor) -> Results:
    yield "features, one sound", extractor(sound(0.5), **AS_TENSORS)
    yield "features, a long sound", extractor(sound(2.5), **AS_TENSORS)
    yield "features, padded", extractor(sounds(), padding=True, **AS_TENSORS)
    masked = extractor(sounds(), padding=True, return_attention_mask=True, **AS_TENSORS)
    yield "features, with a mask", masked


def use_ctc_model(folder: Path) -> Results:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForCTC.from_pretrained(folder)
    yield from use_feature_extractor(processor.feature_extractor)

    batch = processor(audio=sounds(), padding=True, **AS_TENSORS)
    output = model(**batch)
    yield "forward, padded", output
    for seconds in (0.05, 4):
        yield f"forward, {seconds} s", model(**processor(audio=sound(seconds), **AS_TENSORS))
    letters = output.logits.argmax(-1)
    offsets = {"output_char_offsets": True, "output_word_offsets": True}
    yield "transcripts", processor.batch_decode(letters, **offsets)
    yield from use_tokenizer(processor.tokenizer)
    yield from use_named_class(folder, model, batch)

    pipeline = transformers.pipeline(RECOGNITION, str(folder))
    yield "pipeline", pipeline(sounds(), batch_size=3)
    yield "pipeline, in chunks", pipeline(sound(2.5), chunk_length_s=1, return_timestamps="word")


def use_whisper(folder: Path) -> Results:
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    yield from use_feature_extractor(processor.feature_extractor)

    batch = processor(sounds(), return_attention_mask=True, **AS_TENSORS)
    longest = random_ids(len(processor.tokenizer), len(sounds()), model.config.max_target_positions)
    yield "forward", model(**batch, decoder_input_ids=longest)
    transcripts = processor.tokenizer(PROMPTS[:3], padding=True, return_tensors="pt")
    labels = transcripts.input_ids.masked_fill(transcripts.attention_mask == 0, -100)
    yield "scoring given transcripts", model(**batch, labels=labels)
    yield from use_tokenizer(processor.tokenizer)
    yield "decoder prompt", processor.get_decoder_prompt_ids()
    yield from use_named_class(folder, model, {**batch, "decoder_input_ids": longest})
    yield from _transcribing(model, processor, batch)
    yield from _transcribing_past_the_window(model, processor)

    pipeline = transformers.pipeline(RECOGNITION, str(folder))
    brief = {"generate_kwargs": {"max_new_tokens": FEW_TOKENS, "num_beams": 2}}
    yield "pipeline", pipeline(sound(0.8), **brief)
    yield "pipeline, timed", pipeline(sound(0.8), return_timestamps=True, **brief)
    yield "pipeline, in chunks", pipeline(sound(1.5), chunk_length_s=1, batch_size=2, **brief)


def _transcribing(model, processor, batch) -> Results:
    ids = model.generate(**batch)
    yield "generate", ids
    yield "transcripts", processor.batch_decode(ids, skip_special_tokens=True)
    yield "generate, with scores", generated(model, batch)
    yield "language", model.detect_language(batch.input_features)
    exact = {"min_new_tokens": FEW_TOKENS, "max_new_tokens": FEW_TOKENS}
    for task in ("transcribe", "translate"):
        settings = {"task": task, "language": ["en", "zh", "de"]}
        yield f"generate, to {task}", generated(model, batch, **settings, **exact)
    prompt_ids = processor.get_prompt_ids("the cat", return_tensors="pt")
    yield "generate after a prompt", generated(model, batch, prompt_ids=prompt_ids, **exact)

    one_pass = {"return_timestamps": True, "force_unique_generate_call": True}
    timed = generated(model, batch, **one_pass)
    yield "generate with timestamps", timed
    for row, bare in itertools.product(timed["sequences"], (False, True)):
        options = {"decode_with_timestamps": True, "skip_special_tokens": bare}
        yield "timed text", processor.decode(row, output_offsets=True, **options)
    yield "every time", _decoded_times(processor.tokenizer)
    many = {"min_new_tokens": 16, "max_new_tokens": 16, "repetition_penalty": 2.0}
    aligned = model.generate(**batch, return_token_timestamps=True, **many)
    yield "times of tokens", aligned["token_timestamps"]


def _decoded_times(tokenizer) -> str:
    added_ids = sorted(tokenizer.get_added_vocab().values())
    return tokenizer.decode(added_ids, decode_with_timestamps=True, skip_special_tokens=True)


def _transcribing_past_the_window(model, processor) -> Results:
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    batch = processor([sound(2.4), sound(1.2)], **whole, **AS_TENSORS)
    output = model.generate(
        **batch,
        return_timestamps=True,
        condition_on_prev_tokens=True,
        return_segments=True,
        return_dict_in_generate=True,
        output_scores=True,
    )
    yield "generate past the window", output["sequences"]
    for segment in itertools.chain(*output["segments"]):
        yield "a segment", [segment["start"], segment["end"], segment["result"]["scores"]]
