"""transformers' `generate`: direct, compiled, and behind each framework's class."""

import inspect
import math
import time
from collections.abc import Callable
from functools import wraps
from typing import Any

import transformers
from torch import Tensor

from ata_integrations.benchmark.continuous_batching import run_continuous_batching
from ata_integrations.benchmark.results import Measurement
from ata_integrations.benchmark.setup import Setup
from ata_integrations.benchmark.tasks import Task, encode_chats
from ata_integrations.benchmark.workloads import ANSWER_TOKEN_COUNT

STATIC_CACHE_STEP = 512
"""Static cache lengths are multiples of this, so that short tasks share one compilation."""


class TransformersContestants:
    """The peers that transformers runs, on one model with its default attention.

    The framework classes report no usage, so `generate` is wrapped to record its output tokens
    and the time of its first logits.
    """

    def __init__(self, setup: Setup) -> None:
        transformers.logging.set_verbosity_error()
        self._setup = setup
        self._model = setup.load_model(setup.transformers_dtype)
        self._tokenizer = setup.load_tokenizer()
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._static_caches: dict[int, Any] = {}
        self._first_token_time: float | None = None
        self._answers: list[list[int]] = []
        generate = self._model.generate

        @wraps(generate)
        def generate_and_record(*, input_ids: Tensor, **settings: Any) -> Any:
            # A forward hook would be traced into the compiled step; a logits processor is not.
            processors = transformers.LogitsProcessorList([self._record_first_token])
            output = generate(input_ids=input_ids, logits_processor=processors, **settings)
            self._answers += getattr(output, "sequences", output)[:, input_ids.shape[1] :].tolist()
            return output

        self._model.generate = generate_and_record

    def measure_task(self, name: str, task: Task) -> Measurement:
        """Time `task`. Building the framework's class or the KV cache is not timed."""
        settings: dict[str, Any] = {"max_new_tokens": task.max_tokens, "do_sample": task.is_sampled}
        if task.is_sampled:
            settings |= task.sampling | {"top_k": 0}
        self._first_token_time, self._answers, start = None, [], 0.0
        if name.startswith("generate_batch"):
            use_cuda_graphs = name == "generate_batch-graphs"
            seconds, self._answers = run_continuous_batching(
                self._model, self._tokenizer, task, settings, use_cuda_graphs
            )
        else:
            call = {
                "ChatHuggingFace": self._prepare_langchain,
                "HuggingFaceLLM": self._prepare_llama_index,
                "generate": self._prepare_generate,
                "generate-compiled": self._prepare_compiled_generate,
            }[name](task, settings)
            start = time.perf_counter()
            call()
            seconds = time.perf_counter() - start
        eos_ids = self._model.generation_config.eos_token_id
        eos_ids = eos_ids if isinstance(eos_ids, list) else [eos_ids]
        lengths = [
            next((count for count, token in enumerate(answer, 1) if token in eos_ids), None)
            for answer in self._answers
        ]
        first_token_time = self._first_token_time if len(task.chats) == 1 else None
        return Measurement(
            seconds=seconds,
            first=first_token_time and first_token_time - start,
            tokens=sum(n or len(answer) for n, answer in zip(lengths, self._answers, strict=True)),
            cut=None in lengths,
            note="unconstrained" if task.schema else "",
        )

    def _record_first_token(self, _input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._first_token_time is None:
            scores[0, 0].item()  # Synchronizes with the device.
            self._first_token_time = time.perf_counter()
        return scores

    def _prepare_langchain(self, task: Task, settings: dict[str, Any]) -> Callable[[], object]:
        from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

        pipeline = transformers.pipeline(
            "text-generation",
            model=self._model,
            tokenizer=self._tokenizer,
            return_full_text=False,
            **settings,
        )
        llm = ChatHuggingFace(llm=HuggingFacePipeline(pipeline=pipeline), tokenizer=self._tokenizer)
        chats: list[Any] = task.chats
        return lambda: llm.batch(chats)

    def _prepare_llama_index(self, task: Task, settings: dict[str, Any]) -> Callable[[], object]:
        from llama_index.core.llms import ChatMessage
        from llama_index.llms.huggingface import HuggingFaceLLM

        llm = HuggingFaceLLM(
            model=self._model,
            tokenizer=self._tokenizer,
            context_window=self._model.config.max_position_embeddings,
            max_new_tokens=task.max_tokens,
            generate_kwargs={key: settings[key] for key in settings.keys() - {"max_new_tokens"}},
        )
        return lambda: llm.chat([ChatMessage(**message) for message in task.chats[0]])

    def _prepare_generate(self, task: Task, settings: dict[str, Any]) -> Callable[[], object]:
        def generate_answers() -> None:
            texts = self._tokenizer.apply_chat_template(
                task.chats, add_generation_prompt=True, tokenize=False
            )
            inputs = self._tokenizer(
                texts, add_special_tokens=False, padding=True, padding_side="left"
            ).convert_to_tensors("pt")
            self._model.generate(**inputs.to(self._model.device), **settings)

        return generate_answers

    def _prepare_compiled_generate(
        self, task: Task, settings: dict[str, Any]
    ) -> Callable[[], object]:
        """Reuse the static cache, whose tensor addresses the captured CUDA graph depends on."""
        max_tokens = task.max_tokens
        if self._setup.is_random:  # Attention reads the unused part of a static cache too.
            max_tokens = min(max_tokens, ANSWER_TOKEN_COUNT)
        token_count = len(encode_chats(self._tokenizer, task.chats)[0]) + max_tokens
        length = math.ceil(token_count / STATIC_CACHE_STEP) * STATIC_CACHE_STEP
        if length not in self._static_caches:
            self._static_caches[length] = transformers.StaticCache(self._model.config, length)
        self._static_caches[length].reset()
        compile_config: Any = transformers.CompileConfig(dynamic=False)
        compile_config._compile_all_devices = True  # Else `generate` does not compile on a CPU.
        # Recent transformers releases deprecate the name `past_key_values`.
        has_cache_parameter = "cache" in inspect.signature(self._model.forward).parameters
        compiled_settings = {
            "max_new_tokens": max_tokens,
            "cache" if has_cache_parameter else "past_key_values": self._static_caches[length],
            "compile_config": compile_config,
        }
        return self._prepare_generate(task, settings | compiled_settings)
