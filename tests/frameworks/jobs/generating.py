"""`generate` alone, and in trainers and loops. Its tokens and scores stand in for losses."""

import importlib
import threading

import torch
import transformers
from scenarios import main, witness
from tiny_llama import llama
from transformers import CompileConfig, Seq2SeqTrainer, Seq2SeqTrainingArguments

PROMPT = torch.tensor([[2, 3, 4]])
TOKENS = {"min_new_tokens": 8, "max_new_tokens": 8}


class Witness(transformers.LogitsProcessor):
    def __init__(self, step):
        self.step = step

    def __call__(self, tokens, scores):
        witness(self.step, scores.softmax(-1).max() + tokens.sum())
        return scores


def generate(model, step, **options):
    return model.generate(PROMPT, logits_processor=[Witness(step)], **TOKENS, **options)


def modes():
    model = llama()
    generate(model, 1, do_sample=True)
    generate(model, 2)
    generate(model, 3, num_beams=2)
    generate(model, 4, assistant_model=llama())
    generate(model, 5)


def on_threads():
    """As with a streamer."""

    class Own(transformers.LlamaForCausalLM):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)

    model = llama(Own)
    for step in range(1, 6):
        thread = threading.Thread(target=generate, args=(model, step))
        thread.start()
        thread.join()
    return {"own_code": Own.generate.__code__.co_code.hex()}


def whisper():
    """Its own `generate` calls the common one for each piece of a long recording."""
    sides = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sides.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1),
        **{"vocab_size": 8, "num_mel_bins": 4, "d_model": 8, "max_source_positions": 4},
        decoder_start_token_id=2,
        begin_suppress_tokens=None,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config.no_timestamps_token_id = 5
    for step in range(1, 6):
        options = {"logits_processor": [Witness(step)], "max_new_tokens": 1}
        model.generate(torch.randn(1, 4, 24), return_timestamps=True, **options)


def compiled():
    """With a static cache, `generate` compiles the model's call for decoding."""
    model, graphs = llama(), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    config = CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    for step in range(1, 6):
        generate(model, step, cache_implementation="static", compile_config=config)
    return {"graphs": graphs, "breaks": len(torch._dynamo.utils.counters["graph_break"])}


def train(model, update):
    for step in range(1, 6):
        tokens = model.generate(PROMPT, do_sample=True, **TOKENS)
        loss = model(tokens, labels=tokens).loss
        loss.register_hook(lambda _, step=step, loss=loss: witness(step, loss) * 0 + 1)
        loss.backward()
        update()
        model.zero_grad()


def optimizer_first():
    model = llama()
    train(model, torch.optim.SGD(model.parameters(), lr=0.1).step)


def optimizer_later():
    model = llama()
    for _ in range(7):
        model.generate(PROMPT, **TOKENS)
    train(model, torch.optim.SGD(model.parameters(), lr=0.1).step)


def by_hand():
    model = llama()

    def update():
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad

    train(model, update)


class WitnessTrainer(Seq2SeqTrainer):
    def training_step(self, *args, **kwargs):
        return witness(self.state.global_step + 1, super().training_step(*args, **kwargs))


def in_trainer():
    arguments = Seq2SeqTrainingArguments(
        "in_trainer",
        **{"max_steps": 5, "eval_strategy": "steps", "eval_steps": 3, "save_strategy": "no"},
        **{"use_cpu": True, "report_to": "none", "disable_tqdm": True},
        **{"predict_with_generate": True, "generation_max_length": 8},
        per_device_eval_batch_size=1,
    )
    rows = [{"input_ids": PROMPT[0], "labels": PROMPT[0]}] * 5
    data = {"train_dataset": rows, "eval_dataset": rows}
    trainer = WitnessTrainer(llama(), arguments, **data, compute_metrics=lambda _: {})
    trainer.evaluate()
    trainer.train()


def in_lightning():
    """Only the calls outside its validation are steps."""
    model = llama()
    for name in ("lightning.pytorch", "pytorch_lightning"):
        lightning = importlib.import_module(name)

        class Module(lightning.LightningModule):
            def validation_step(self, batch):
                model.generate(batch, **TOKENS)

        quiet = {"logger": False, "enable_progress_bar": False}
        lightning.Trainer(accelerator="cpu", **quiet).validate(Module(), iter([PROMPT] * 2))
    for step in range(1, 6):
        generate(model, step)


if __name__ == "__main__":
    main(
        *(modes, on_threads, whisper, compiled),
        *(optimizer_first, optimizer_later, by_hand, in_trainer, in_lightning),
    )
