"""Megatron-LM's own `pretrain`, around a tiny model."""

import sys
from unittest import mock

import cuda_is_cpu
import torch
from megatron.core.enums import ModelType
from megatron_core import Stage
from scenarios import join_group, main, witness

# GPU kernels, which it imports and does not use here.
sys.modules["megatron.core.transformer.custom_layers.batch_invariant_kernels"] = mock.MagicMock()

from megatron.training import get_args, initialize, pretrain, training  # noqa: E402
from megatron.training.arguments import core_transformer_config_from_args  # noqa: E402

FLAGS = """
--num-layers 2 --hidden-size 4 --num-attention-heads 1 --seq-length 3 --max-position-embeddings 3
--micro-batch-size 1 --global-batch-size 2 --train-iters 5 --lr 1e-2 --clip-grad 0
--eval-interval 3 --eval-iters 1 --save saved --save-interval 3 --ckpt-format torch
--tokenizer-type NullTokenizer --vocab-size 8 --distributed-backend gloo --num-workers 0
--transformer-impl local --no-gradient-accumulation-fusion --no-masked-softmax-fusion
--no-save-rng --no-load-rng --no-one-logger --log-interval 1 --rerun-mode disabled
"""


def model_provider(*args, pg_collection=None, **kwargs):
    model = Stage(core_transformer_config_from_args(get_args()), None)
    model.pg_collection = pg_collection
    return model


def datasets(sizes, **kwargs):
    return [torch.utils.data.Subset(torch.randn(20, 3, 4), range(20)) for _ in sizes]


def forward(batches, model):
    output = model(next(batches).transpose(0, 1))
    if model.training:
        witness(get_args().curr_iteration + 1, output.sum())
    return output, lambda output: (output.square().sum(), {})


def run(name, *flags):
    join_group(name)
    sys.argv[1:] = [*FLAGS.split(), *flags]
    # Kernels to compile, and the GPU's random generators.
    initialize._compile_dependencies = initialize._set_random_seed = lambda *args, **kwargs: None
    training.set_jit_fusion_options = lambda: None
    training.get_batch_on_this_tp_rank, training.get_batch_on_this_cp_rank = next, len
    torch.cuda.is_available = lambda: sys._getframe(1).f_code.co_name == "initialize_megatron"
    torch.cuda.device_count = lambda: 1
    torch.cuda.get_rng_state = torch.get_rng_state
    datasets.is_distributed = True
    pretrain(datasets, model_provider, ModelType.encoder_or_decoder, forward)


def fresh():
    run("fresh", "--iterations-to-skip", "2")


def resumed():
    run("resumed", "--load", "saved", "--ckpt-step", "3")


if __name__ == "__main__":
    cuda_is_cpu.install()
    main(fresh, resumed)
