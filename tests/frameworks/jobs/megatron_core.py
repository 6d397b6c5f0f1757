"""Five steps of two micro-batches, on two ranks, with Megatron-Core's own parts."""

import os

import cuda_is_cpu
import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.enums import ModelType
from megatron.core.optimizer import OptimizerConfig, distrib_optimizer, get_megatron_optimizer
from megatron.core.optimizer.optimizer import ChainedOptimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MegatronModule, TransformerConfig
from scenarios import join_group, main, witness
from torch.utils.data import DataLoader


class Stage(MegatronModule):
    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = pre_process = post_process = False

    def __init__(self, config, vp_stage):
        super().__init__(config)
        self.layer, self.vp_stage = torch.nn.Linear(4, 4), vp_stage

    def set_input_tensor(self, tensors):
        self.received = tensors[0]

    def forward(self, batch):
        return self.layer(batch if self.received is None else self.received)


def build(name, stages=1, chunks=None, sharded=False):
    join_group(name)
    parallel_state.initialize_model_parallel(1, stages, chunks)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=4,
        num_attention_heads=1,
        pipeline_model_parallel_size=stages,
        virtual_pipeline_model_parallel_size=chunks,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=finalize_model_grads,
    )
    sharing = DistributedDataParallelConfig(use_distributed_optimizer=sharded)
    places = range(chunks) if chunks else [None]
    return [DistributedDataParallel(config, sharing, Stage(config, place)) for place in places]


def optimizer_for(model, **options):
    return get_megatron_optimizer(OptimizerConfig(lr=1e-2, clip_grad=0, **options), model)


def train(model, optimizer, in_step_3=None):
    data = [iter(DataLoader(torch.randn(12, 3, 1, 4), batch_size=None)) for _ in model]

    def run_schedule(step):
        def forward(batches, chunk):
            output = chunk(next(batches))
            if step:
                witness(step, output.sum())
            return output, lambda output: (output.square().sum(), {})

        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=data,
            model=model,
            num_microbatches=2,
            seq_length=3,
            micro_batch_size=1,
            forward_only=not step,
        )

    for step in range(1, 6):
        for chunk in model:
            chunk.zero_grad_buffer()
        run_schedule(step)
        if in_step_3 and step == 3:
            in_step_3()
        if optimizer:
            optimizer.step()
        if step == 1:
            with torch.no_grad():
                run_schedule(None)


def data_parallel():
    model = build("data_parallel", sharded=True)
    # Older releases want Transformer Engine here, even with nothing to quantize.
    distrib_optimizer.quantize_param_shard = lambda *args: None

    def save():
        os.makedirs("saved", exist_ok=True)
        dist_checkpointing.save({"step": 3}, "saved")

    train(model, optimizer_for(model, use_distributed_optimizer=True), save)


def pipeline():
    model = build("pipeline", stages=2)
    train(model, optimizer_for(model))


def interleaved():
    """With an optimizer for each chunk, one step is two of torch's."""
    model = build("interleaved", stages=2, chunks=2)
    train(model, ChainedOptimizer([optimizer_for([chunk]) for chunk in model]))


def no_optimizer():
    train(build("no_optimizer"), None)


if __name__ == "__main__":
    cuda_is_cpu.install()
    main(data_parallel, pipeline, interleaved, no_optimizer)
