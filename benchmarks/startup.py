"""Starting a language model: from an empty cache, a filled one and an artifact, and with few and many equal layers."""

import gc
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from mutsafe_backend import backend

from .measure import largest_error, tolerance_for
from .processes import in_new_process
from .workloads import Setting
from .workloads.decode import SMOLLM2, grouped_llama


def decode(network: Any, token: Tensor, cache: Any) -> Tensor:
    return network(token, past_key_values=cache, use_cache=True).logits


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    return torch.compile(function, backend="mutsafe", fullgraph=True, options={"strict": True, **options})


def _save(path: Path, *inputs: Any) -> Tensor:
    # Torch cannot pickle some guards on the modules of transformers.
    function = _compiled(decode, guard_filter_fn=torch.compiler.keep_portable_guards_unsafe).aot_compile((inputs, {}))
    function.save_compiled_function(path)
    return function(*inputs)


def _load(path: Path, *inputs: Any) -> Tensor:
    with path.open("rb") as file:
        return torch.compiler.load_compiled_function(file, f_globals=globals())(*inputs)


def _compile(_: Path, *inputs: Any) -> Tensor:
    return _compiled(decode)(*inputs)


@torch.no_grad()
def first_step_seconds(step: Callable[..., Tensor], artifact: Path) -> float:
    """Of SmolLM2, after its prompt was read eagerly."""
    from transformers import AutoModelForCausalLM, StaticCache

    network = AutoModelForCausalLM.from_pretrained(SMOLLM2).float().eval()
    prompt, token = torch.arange(100, 108)[None], torch.tensor([[108]])
    ours, eagers = (StaticCache(config=network.config, max_cache_len=64) for _ in range(2))
    for cache in (ours, eagers):
        decode(network, prompt, cache)
    gc.freeze()  # In a forked process, one full collection copies the whole heap.
    start = time.perf_counter()
    logits = step(artifact, network, token, ours)
    seconds = time.perf_counter() - start
    expected = [decode(network, token, eagers)]
    assert largest_error(expected, [logits]) <= tolerance_for(expected)
    return seconds


def stage_seconds(layers: int) -> float:
    """What stages 4 to 10 take of a Llama's first decode step."""
    case, taken, stages = grouped_llama(Setting(), 576, layers=layers), [], backend._compile_aot_graph

    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        compilation = stages(*arguments)
        taken.append(time.perf_counter() - start)
        return compilation

    gc.freeze()
    with mock.patch.object(backend, "_compile_aot_graph", timed):
        case.step(_compiled(case.function))
    return sum(taken)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="mutsafe-benchmark-") as folder:

        def run(cache: str, function: Callable[..., float], *arguments: Any) -> float:
            return in_new_process(Setting(), {"MUTSAFE_CACHE_DIR": os.path.join(folder, cache)}, function, *arguments)

        artifact = Path(folder, "decode.bin")
        cold, warm = (run("shared", first_step_seconds, _compile, artifact) for _ in range(2))
        run("shared", first_step_seconds, _save, artifact)
        loaded = run("empty", first_step_seconds, _load, artifact)
        print(f"SmolLM2's first decode step: {cold:.2f} s cold, {warm:.2f} s warm, {loaded:.2f} s from an artifact")
        few, many = (run(str(layers), stage_seconds, layers) for layers in (3, 30))
        print(f"stages 4 to 10: {few:.2f} s for 3 layers, {many:.2f} s for 30")


if __name__ == "__main__":
    main()
