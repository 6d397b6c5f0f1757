"""torchtitan's debug Llama, cut to one layer. It validates and saves in step 3."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import tokenizers
import torchtitan_on_cpu  # noqa: F401
from scenarios import join_group, main, witness
from torchtitan import trainer as trainer_module
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.validator import Validator
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", HF_DATASETS_CACHE="cache")
# It ends by giving the other ranks two seconds.
trainer_module.time = SimpleNamespace(**{**vars(time), "sleep": lambda seconds: None})


def write_assets():
    data = Path("tests/assets/c4_test/data.json")  # where the debug model looks
    data.parent.mkdir(parents=True)
    data.write_text("".join(json.dumps({"text": "a b b " * n}) + "\n" for n in range(5, 50)))
    vocabulary = {"<s>": 0, "</s>": 1, "a": 2, "b": 3}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))


def build(name, folder=None, load_step=-1, **profiler):
    config = llama3_debugmodel(seq_len=16)
    config.hf_assets_path, config.dump_folder = ".", folder or name
    config.model.layers = config.model.layers[:1]
    config.model.local_compile_regions = []  # Compiling would take most of a minute.
    config.debug.seed, config.activation_remat = 0, None
    training = config.training
    training.num_tokens_per_microbatch_per_dp_rank = 32
    training.steps, training.disable_cuda_graphs, training.mixed_precision_param = (
        5,
        True,
        "float32",
    )
    training.num_tokens_per_train_step = 2 * training.num_tokens_per_microbatch_per_dp_rank
    config.checkpointer = CheckpointManager.Config(
        interval=3, load_step=load_step, last_save_model_only=False
    )
    config.validator = Validator.Config(freq=3, steps=1, dataloader=config.dataloader)
    config.profiler = type(config.profiler)(**profiler)
    join_group(name)
    trainer = config.build()
    engine, update = trainer.engine, trainer.engine.optim.step

    def witnessed_update(loss, **options):
        return update(witness(engine.num_completed_steps + 1, loss), **options)

    engine.optim.step = witnessed_update
    return trainer


def train(trainer):
    trainer.train()
    trainer.close()


def fresh():
    train(build("fresh"))


def resumed():
    train(build("resumed", "fresh", load_step=3))


def own_loop():
    trainer = build("own_loop")
    batches = trainer.microbatch_generator(trainer.dataloader)
    for _ in range(5):
        trainer.train_step(batches)
    trainer.close()


def profiled():
    schedule = {"profile_freq": 4, "profiler_warmup": 1, "profiler_active": 2}
    train(build("profiled", enable_profiling=True, **schedule))


def with_tool_torch():
    """Last in a launch that is otherwise unpatched, which saves importing all this again."""
    import autonvtx

    autonvtx.install(tool="torch", steps="3-4", out="installed")
    profiled()


if __name__ == "__main__":
    write_assets()
    main(fresh, resumed, own_loop, profiled, with_tool_torch)
