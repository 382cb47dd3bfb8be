"""Which contestants run in which workloads."""

import importlib.metadata
from collections.abc import Collection

from ata_integrations.benchmark.setup import Setup
from ata_integrations.benchmark.workloads import CONTESTANTS, WORKLOADS
from ata_integrations.errors import RequestError

_DEFAULT_ONLY_ON_CUDA = {"generate-compiled", "generate_batch", "generate_batch-graphs"}
_PACKAGES_AND_EXTRAS = {
    "ChatHuggingFace": ("langchain-huggingface", "bench"),
    "HuggingFaceLLM": ("llama-index-llms-huggingface", "bench"),
    "serve": ("fastapi", "serve"),
}


def select_contestants(
    setup: Setup,
    workload_names: Collection[str],
    requested: Collection[str] | None,
    *,
    has_gguf: bool,
    has_url: bool,
) -> dict[str, list[str]]:
    """Return the contestants of each workload: those `requested`, or else the default ones."""
    _check_names("row", workload_names, WORKLOADS)
    _check_names("contestant", requested or (), CONTESTANTS)
    unmet_requirements = {}
    if not has_gguf:
        unmet_requirements["llama.cpp"] = "a 16-bit file of the model, given with --gguf"
    if not has_url:
        unmet_requirements["url"] = "a server, given with --url"
    if not setup.is_cuda:
        unmet_requirements["generate_batch-graphs"] = "a CUDA device"
    if setup.is_random:
        unmet_requirements |= dict.fromkeys(("cli", "serve", "llama.cpp"), "a real model")
    for name in unmet_requirements.keys() & set(requested or ()):
        raise RequestError(f"The contestant {name} needs {unmet_requirements[name]}.")
    defaults = set(CONTESTANTS) - (set() if setup.is_cuda else _DEFAULT_ONLY_ON_CUDA)
    enabled = set(requested or defaults) - unmet_requirements.keys()
    selection = {
        workload_name: names
        for workload_name, workload in WORKLOADS.items()
        if workload_name in workload_names
        and (names := [name for name in workload.contestants if name in enabled])
    }
    if not selection:
        raise RequestError("None of these contestants runs in any of these rows.")
    for name in _PACKAGES_AND_EXTRAS.keys() & set().union(*selection.values()):
        package, extra = _PACKAGES_AND_EXTRAS[name]
        if not any(importlib.metadata.distributions(name=package)):
            raise RequestError(f"{name} needs {package}: pip install 'ata-integrations[{extra}]'")
    return selection


def _check_names(kind: str, names: Collection[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise RequestError(
                f"There is no {kind} {name!r}. Choose from: {', '.join(valid_names)}."
            )
