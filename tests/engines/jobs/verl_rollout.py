"""A controller with verl's marks, and verl's own server actor around a vLLM engine of two ranks."""

import asyncio
import json
import time
from pathlib import Path
from types import SimpleNamespace

import ray
import tiny_llama
import torch
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.profiler import marked_timer
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.replica import RolloutMode
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

RANKS = 2


def make_server(construct, node_rank=0):
    config = RolloutConfig(
        name="vllm",
        tensor_model_parallel_size=RANKS,
        prompt_length=32,
        response_length=16,
        enable_sleep_mode=False,
        engine_kwargs={"vllm": tiny_llama.VLLM_OPTIONS},
    )
    model = HFModelConfig(path=tiny_llama.write())
    place = {"replica_rank": 0, "node_rank": node_rank, "gpus_per_node": RANKS, "nnodes": 1}
    return construct(config, model, RolloutMode.STANDALONE, [], cuda_visible_devices="", **place)


def generate(server, name, tokens):
    """Returns how many it got."""
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return len(ray.get(server.generate.remote(tiny_llama.LONG, options, name)).token_ids)


def send_weights(server):
    done = server.collective_rpc.remote("update_weights_from_ipc", kwargs={"use_shm": True})
    job = ray.get_runtime_context().get_job_id()
    for rank in range(RANKS):
        address = f"ipc:///tmp/rl-colocate-zmq-{job}-replica-0-rank-{rank}.sock"
        sender = BucketedWeightSender(address, bucket_size_mb=1, use_shm=True)
        asyncio.run(sender.async_send_weights([("model.norm.weight", torch.ones(64))]))
    ray.get(done)


def main():
    ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
    server = make_server(ray.remote(vLLMHttpServer).remote)
    ray.get(server.launch_server.remote())
    tokens = [generate(server, "validation", 4)]
    for step in range(1, 5):
        RayPPOTrainer._start_profiling(SimpleNamespace(global_steps=step), False)
        with marked_timer("step", {}):
            with marked_timer("gen", {}):
                tokens.append(generate(server, f"step-{step}", step + 1))
            with marked_timer("update_actor", {}):
                time.sleep(0.2)
            with marked_timer("update_weights", {}):
                send_weights(server)
    Path("results.json").write_text(json.dumps(tokens))
    make_server(vLLMHttpServer, node_rank=1)  # A second host would be needed to launch it.


if __name__ == "__main__":
    main()
