import pytest
from langchain_core.prompt_values import StringPromptValue

from ata_integrations.langchain import ATALLM, ChatATA

PROMPTS = [StringPromptValue(text="Hello"), StringPromptValue(text="Goodbye")]


def get_texts(result):
    return [[generation.text for generation in choices] for choices in result.generations]


@pytest.mark.parametrize("model_class", [ChatATA, ATALLM])
async def test_n_gives_distinct_reproducible_generations(llm):
    texts = get_texts(llm.generate_prompt(PROMPTS, n=3, seed=1))
    assert [len(set(choices)) for choices in texts] == [3, 3]
    assert get_texts(llm.generate_prompt(PROMPTS, seed=1)) == [choices[:1] for choices in texts]
    with_field = llm.model_copy(update={"n": 3, "seed": 1})
    assert get_texts(await with_field.agenerate_prompt(PROMPTS)) == texts


@pytest.mark.parametrize("model_class", [ChatATA])
def test_streaming_callbacks_do_not_drop_choices(llm):
    assert len(llm.generate_prompt(PROMPTS[:1], n=2, stream=True).generations[0]) == 2
