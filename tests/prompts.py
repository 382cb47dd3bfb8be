"""Prompts with known structures, and helpers that run them."""

import torch

from ata_integrations import Structure, SubTask
from ata_integrations.engine.sequence import Sequence
from ata_integrations.protocol.stream import Channel, Stream
from ata_integrations.steering.steerer import Steerer
from ata_integrations.structure import Group, Span
from ata_integrations.structure.annotations import Annotation
from ata_integrations.structure.builder import build_structure


def parse_structure(markup):
    """Return the structure that a perfect tagger would give for an annotated conversation."""
    annotation = Annotation.parse(markup)
    return build_structure(annotation.text, annotation.tags)


def build_list_structure(subtasks, kind="parallel", prefix="Answer these:\n", suffix="", **fields):
    """Return the structure of a numbered list of ``subtasks``."""
    text, leaves = prefix, []
    for number, subtask in enumerate(subtasks, 1):
        label = Span(text=f"{number}.", start=len(text), end=len(text) + len(f"{number}."))
        text += f"{number}. {subtask}\n"
        leaves.append(SubTask.from_range(text, label.end + 1, len(text) - 1, label=label))
    root = Group(kind=kind, children=leaves, independent=kind == "parallel")
    return Structure(text=text.rstrip() + suffix, root=root, **fields)


def find_span(text, substring, kind=Span, **fields):
    return kind.from_range(
        text, text.index(substring), text.index(substring) + len(substring), **fields
    )


def build_branch_structure(
    condition, then, otherwise, prefix="The cat sat on the mat.\n", **fields
):
    """Return the structure of an if/otherwise prompt."""
    text = f"{prefix}If {condition}, {then}. Otherwise, {otherwise}."
    arms = find_span(text, then, SubTask), find_span(text, otherwise, SubTask, **fields)
    conditions = (find_span(text, condition), None)
    return Structure(text=text, root=Group(kind="branch", children=arms, conditions=conditions))


PARALLEL = build_list_structure(
    ["Name a red fruit.", "What is 12 times 12?", "Who wrote Faust? 歌德 🙂"]
)
CHAIN = build_list_structure(["Pick a number.", "Double it.", "Spell the result."], kind="chain")
BRANCH = build_branch_structure("the text mentions a cat", "name a dog breed", "name a river")


def generate_answer(model, structure, **settings):
    settings = {"max_tokens": 24, "temperature": 0} | settings
    return model.submit(structure.text, structure=structure, **settings).result()


def run_sequences(engine, sequences):
    channel = Channel()
    with Stream(channel) as stream:
        engine.scheduler.submit((sequences for _ in range(1)), channel)
        list(stream)


def create_forced_sequence(token_ids, prompt_length, steerer=None):
    """Return a sequence that decodes ``token_ids`` one by one, and the list of its logits."""
    logits = []

    def select_tokens(prediction):
        logits.append(prediction.logits.cpu())
        sequence.steerer.append_text("")
        return token_ids[len(sequence.token_ids) :][:1]

    sequence = Sequence(token_ids[:prompt_length], select_tokens, steerer or Steerer())
    return sequence, logits


def compute_logits(engine, token_ids, prompt_length, steerer=None):
    sequence, logits = create_forced_sequence(token_ids, prompt_length, steerer)
    run_sequences(engine, [sequence])
    return torch.stack(logits)


def generate_reference(model, tokenizer, messages, max_new_tokens, **settings):
    """Return the text and token count of transformers' own ``generate``."""
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    settings = {"do_sample": False} | settings
    output = model.generate(**inputs, max_new_tokens=max_new_tokens, **settings)
    tokens = output[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)
