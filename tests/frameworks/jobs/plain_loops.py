"""Loops with no trainer, each under an `install()` and in a run folder of its own."""

import contextlib
import functools
import json
import time
from pathlib import Path

import accelerate
import datasets
import gymnasium
import numpy as np
import peft
import safetensors.numpy
import safetensors.torch
import tokenizers
import torch
import transformers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import autonvtx

WAIT = 0.05


@contextlib.contextmanager
def case(name):
    """Gives a function that takes a training step."""
    autonvtx.install(out=name)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(torch.ones(1)).backward()
        optimizer.step()

    yield step
    autonvtx.uninstall()


class SlowToStart:
    def __len__(self):
        return 2

    def __iter__(self):
        time.sleep(WAIT)
        return iter([[0], [1]])


def loaders():
    for name, make in {"torch": DataLoader, "stateful": StatefulDataLoader}.items():
        for kind, options in {
            "alone": {},
            "workers": {"num_workers": 1},
            "persistent": {"num_workers": 1, "persistent_workers": True},
        }.items():
            with case(f"{name}-{kind}") as step:
                loader = make([0, 1], batch_sampler=SlowToStart(), **options)
                for _ in loader:
                    step()
                for _ in loader:
                    step()
                    break
                step()
            del loader
    with case("accelerate") as step:
        loader = accelerate.Accelerator(cpu=True).prepare(DataLoader([0, 1, 2], num_workers=1))
        for _ in range(2):
            for _ in loader:
                step()
                break
        step()


class Maze(gymnasium.Env):
    """Each step ends the episode, so a vector's next step resets it."""

    action_space = observation_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, 1.0, True, False, {}


def environments():
    with case("gymnasium") as step:
        vector = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.Wrapper(Maze())] * 3)
        for env, action in (
            (gymnasium.make("CartPole-v1"), 0),
            (gymnasium.wrappers.vector.RecordEpisodeStatistics(vector), np.zeros(3, int)),
        ):
            env.reset(seed=0)
            env.step(action), env.step(action)
            step()


def saving(tokenizer):
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 2, "n_positions": 2, "vocab_size": 3}
    with case("saving") as step:
        model = transformers.GPT2Model(transformers.GPT2Config(**sizes))
        step()
        model.save_pretrained("model"), tokenizer.save_pretrained("model")
        peft.get_peft_model(model, peft.LoraConfig(r=1)).save_pretrained("adapter")
        safetensors.torch.save_model(torch.nn.Linear(1, 1), "layer.safetensors")
        safetensors.torch.save({"x": torch.ones(1)})
        safetensors.numpy.save({"x": np.ones(1)})
        safetensors.numpy.save_file({"x": np.ones(1)}, "array.safetensors")
        step()


class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    def __call__(self, text):
        return super().__call__(text.lower())


def cache_keys(tokenizer, own):
    texts = datasets.Dataset.from_dict({"text": ["a b", "b"]})
    functions = (
        *(tokenizer, tokenizer.__call__, functools.partial(tokenizer, padding=False), own),
        lambda text: {"ids": tokenizer.encode(text)},
    )
    return [texts.map(each, input_columns="text")._fingerprint for each in functions]


def tokenizing(tokenizer, own):
    keys = {"plain": cache_keys(tokenizer, own)}
    with case("tokenizing") as step:
        keys["patched"] = cache_keys(tokenizer, own)
        batches = iter(DataLoader(["a", "b"]))
        for (text,) in batches:
            tokenizer(text), tokenizer.encode(text)
            step()
    return keys


if __name__ == "__main__":
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "?": 2}, "?"))
    both = (transformers.PreTrainedTokenizerFast, OwnTokenizer)
    tokenizer, own = (make(tokenizer_object=words) for make in both)
    keys = tokenizing(tokenizer, own)
    loaders(), environments(), saving(tokenizer)
    Path("keys.json").write_text(json.dumps(keys))
    # An iterator that lives until Python shuts down.
    autonvtx.install(out="left-over")
    left_over = iter(DataLoader([0, 1], num_workers=1))
    next(left_over)
