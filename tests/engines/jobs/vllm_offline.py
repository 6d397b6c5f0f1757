"""Usage: vllm_offline.py SCENARIO... Each has an `LLM` of its own, which forks as on a GPU."""

import gc
import json
import sys
import time
from pathlib import Path

import psutil
import tiny_llama
from vllm import LLM, SamplingParams
from vllm_on_cpu import kernels  # noqa: F401  (once, for all the children)

SCENARIOS = {
    "tensor": {"tensor_parallel_size": 2, "async_scheduling": False},
    "pipeline": {"pipeline_parallel_size": 2},
    "one_process": {},
    "pooling": {"runner": "pooling", "distributed_executor_backend": "mp"},
}


def answer(llm, *prompts):
    prompts = [{"prompt_token_ids": each} for each in prompts]
    if llm.model_config.runner_type == "pooling":
        return [each.outputs.embedding for each in llm.embed(prompts[:1], use_tqdm=False)]
    greedy = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True)
    return [each.outputs[0].token_ids for each in llm.generate(prompts, greedy, use_tqdm=False)]


def run(name):
    options = {**tiny_llama.VLLM_OPTIONS, **SCENARIOS[name]}
    before = psutil.Process().children(recursive=True)
    gc.freeze()  # or each forked process would go through all that was imported
    llm = LLM(tiny_llama.write(), weight_transfer_config={"backend": "none"}, **options)
    outputs = answer(llm, tiny_llama.LONG)
    time.sleep(1)
    idle = time.monotonic_ns()
    if name == "tensor":
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": []})
        llm.collective_rpc("start_weight_update")
        llm.collective_rpc("update_weights", args=({},))
        llm.collective_rpc("finish_weight_update")
    outputs += answer(llm, tiny_llama.SHORT, tiny_llama.LONG)
    pids = [each.pid for each in psutil.Process().children(recursive=True) if each not in before]
    llm.llm_engine.engine_core.shutdown()
    return {"outputs": outputs, "idle": idle, "pids": pids}


if __name__ == "__main__":
    Path("results.json").write_text(json.dumps({name: run(name) for name in sys.argv[1:]}))
