"""Five steps of TRL's trainers. GRPO and RLOO generate in every other one: 1, 3 and 5."""

import asyncio
import pickle
from types import SimpleNamespace
from unittest.mock import MagicMock

import peft
import trl
from datasets import Dataset
from scenarios import main, witness
from tiny_llama import llama, tokenizer
from transformers import LlamaForSequenceClassification, TrainerCallback
from trl import DPOTrainer, GRPOTrainer, RLOOTrainer, SFTTrainer
from trl.extras.profiling import profiling_context
from trl.generation import vllm_generation

PROMPT = {"prompt": "a b"}
ONLINE = {"num_generations": 2, "max_completion_length": 8, "num_iterations": 2, "beta": 0.1}


def length(completions, **_):
    return [float(len(text)) for text in completions]


class Judge:
    """Each waits for the other, so their ranges cross."""

    def __init__(self):
        self.second_began, self.first_done = asyncio.Event(), asyncio.Event()

    async def first(self, completions, **_):
        await self.second_began.wait()
        self.second_began.clear()
        self.first_done.set()
        return [float("a" in text) for text in completions]

    async def second(self, completions, **_):
        self.second_began.set()
        await self.first_done.wait()
        self.first_done.clear()
        return [float("b" in text) for text in completions]


def build(name, base, row, settings, model=None, **extra):
    class WitnessTrainer(base):
        def training_step(self, *args, **kwargs):
            return witness(self.state.global_step + 1, super().training_step(*args, **kwargs))

    llama().save_pretrained(name)
    arguments = getattr(trl, base.__name__.replace("Trainer", "Config"))(
        name,
        **{"max_steps": 5, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        **{"use_cpu": True, "bf16": False, "learning_rate": 1e-2, "save_strategy": "no"},
        **{"report_to": "none", "disable_tqdm": True, "logging_steps": 1, **settings},
    )
    return WitnessTrainer(
        model(name) if model else name,
        args=arguments,
        train_dataset=Dataset.from_list([row] * 32),
        processing_class=tokenizer(),
        **extra,
    )


def train(trainer):
    """Returns what TRL logged, apart from times."""
    trainer.train()
    timed = ("time", "per_second")
    return {
        "logs": [
            {key: repr(value) for key, value in entry.items() if not any(t in key for t in timed)}
            for entry in trainer.state.log_history
        ]
    }


class OwnBlock(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        with profiling_context(self.trainer, "own block"):
            pass


def grpo():
    llama(LlamaForSequenceClassification, num_labels=1).save_pretrained("scorer")
    judge, unnamed = Judge(), llama(LlamaForSequenceClassification, num_labels=1)
    settings = {"sync_ref_model": True, "ref_model_sync_steps": 4, **ONLINE}
    settings |= {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": 2}
    trainer = build(
        *("grpo", GRPOTrainer, PROMPT, settings),
        reward_funcs=[length, judge.first, judge.second, "./scorer", unnamed],
        reward_processing_classes=[None, None, None, tokenizer(), tokenizer()],
        eval_dataset=Dataset.from_list([PROMPT]),
        callbacks=[block := OwnBlock()],
    )
    block.trainer = trainer
    facts = train(trainer)
    pickled = pickle.dumps((trainer.reward_funcs[0], trainer.reward_func_names, trainer.args))
    return {**facts, "pickled": pickled.hex(), "is_untouched": trainer.reward_funcs[0] is length}


def new_adapter():
    options = {"reward_funcs": length, "peft_config": peft.LoraConfig()}
    return train(build("new_adapter", GRPOTrainer, PROMPT, ONLINE, **options))


def old_adapter():
    def model(name):
        config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(type(llama()).from_pretrained(name), config)

    return train(build("old_adapter", GRPOTrainer, PROMPT, ONLINE, model, reward_funcs=length))


def with_vllm():
    """vLLM is not installed here. TRL's own code hands weights and prompts to a mock of it."""

    def complete(prompts, **_):
        def answer(tokens):
            logprobs = [{each: SimpleNamespace(logprob=-1.0, rank=1)} for each in tokens]
            return SimpleNamespace(token_ids=tokens, logprobs=logprobs)

        return [
            SimpleNamespace(prompt_token_ids=[2, 3], outputs=[answer([4] * (at + 1))])
            for at in range(len(prompts))
        ]

    engine = MagicMock(generate=complete)
    vars(vllm_generation).update(LLM=lambda **_: engine, SamplingParams=MagicMock())
    vllm_generation.is_vllm_available = lambda **_: True
    settings = {"use_vllm": True, "vllm_mode": "colocate", **ONLINE}
    return train(build("with_vllm", GRPOTrainer, PROMPT, settings, reward_funcs=length))


def rloo():
    return train(build("rloo", RLOOTrainer, PROMPT, ONLINE, reward_funcs=length))


def sft():
    return train(build("sft", SFTTrainer, {"text": "a b c d"}, {}))


def dpo():
    return train(build("dpo", DPOTrainer, {**PROMPT, "chosen": " c", "rejected": " d"}, {}))


if __name__ == "__main__":
    main(grpo, new_adapter, old_adapter, with_vllm, rloo, sft, dpo)
