"""transformers' continuous batching, through the manager that `generate_batch` wraps."""

import copy
import time
from typing import Any

from transformers import ContinuousBatchingConfig

from ata_integrations.benchmark.tasks import Task, encode_chats
from ata_integrations.errors import GenerationError

BLOCK_SIZE = 256
"""The default tokens per KV block. The option's name differs between transformers releases."""
MAX_BATCH_TOKENS = 2048
"""Below the default of 8,192: without flash attention a step's cost is queries times all keys."""
MIN_BLOCK_COUNT = 2 * MAX_BATCH_TOKENS // BLOCK_SIZE
"""The manager's own warm-up fills the cache with a step of `MAX_BATCH_TOKENS` and its context."""


def run_continuous_batching(
    model: Any, tokenizer: Any, task: Task, settings: dict[str, Any], use_cuda_graphs: bool
) -> tuple[float, list[list[int]]]:
    """Return the seconds that `task` took, and the generated token ids of each request.

    Allocating and freeing the KV cache, which `generate_batch` does in every call, is not timed.
    The cache is sized for this task, and shares no prefix. CUDA graphs live as long as the
    manager, so with `use_cuda_graphs` an untimed pass captures them first.
    """
    generation_config = copy.deepcopy(model.generation_config)
    generation_config.update(**settings)
    lengths = [len(prompt) + task.max_tokens for prompt in encode_chats(tokenizer, task.chats)]
    graph_options: dict[str, Any] = {
        "use_cuda_graph": True,
        "q_padding_interval_size": 16,
        "kv_padding_interval_size": 2048,
    }
    batching_config = ContinuousBatchingConfig(
        num_blocks=max(sum(length // BLOCK_SIZE + 2 for length in lengths), MIN_BLOCK_COUNT),
        max_batch_tokens=MAX_BATCH_TOKENS,
        max_requests_per_batch=len(lengths),
        allow_block_sharing=False,
        safety_margin=0,
        **(graph_options if use_cuda_graphs else {}),
    )
    with model.continuous_batching_context_manager(
        generation_config=generation_config, continuous_batching_config=batching_config
    ) as manager:
        if use_cuda_graphs:
            _generate_answers(manager, tokenizer, task)
        start = time.perf_counter()
        answers = _generate_answers(manager, tokenizer, task)
        return time.perf_counter() - start, answers


def _generate_answers(manager: Any, tokenizer: Any, task: Task) -> list[list[int]]:
    manager.add_requests(encode_chats(tokenizer, task.chats), max_new_tokens=task.max_tokens)
    answers: list[list[int]] = []
    while len(answers) < len(task.chats):
        output = manager.get_result(timeout=1)
        if output is None:
            if not manager.is_running():
                raise GenerationError("The continuous batching thread exited early.")
        elif output.error is not None:
            raise GenerationError(f"Continuous batching failed: {output.error}")
        elif output.is_finished():
            answers.append(output.generated_tokens)
    return answers
