"""A random language model of six words."""

import sys

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

sys.modules["deepspeed"] = None  # Where it is installed, each trainer spends seconds importing it.

WORDS = ("pad", "end", "a", "b", "c", "d")


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "pad"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")


def llama(kind=LlamaForCausalLM, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return kind(LlamaConfig(num_hidden_layers=1, **sizes, **tokens, **options))
