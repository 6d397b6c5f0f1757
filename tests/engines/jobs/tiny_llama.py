"""A model with random weights, for every engine."""

import json
from pathlib import Path

SHORT, LONG = [6, 7], list(range(3, 14))
# The long prompt needs two batches.
MOST_TOKENS_IN_A_BATCH = 8
VLLM_OPTIONS = {
    "load_format": "dummy",
    "dtype": "float32",
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "max_num_seqs": 2,
    "max_num_batched_tokens": MOST_TOKENS_IN_A_BATCH,
    "kv_cache_memory_bytes": 2**23,
    "compilation_config": {"custom_ops": ["none"]},
    "worker_cls": "vllm_on_cpu.kernels.CPUWorker",
}
SGLANG_OPTIONS = {
    "load_format": "dummy",
    "dtype": "float32",
    "device": "cpu",
    "attention_backend": "torch_native",
    "skip_tokenizer_init": True,
    "disable_radix_cache": True,
    "max_total_tokens": 512,
    "max_running_requests": 4,
    "chunked_prefill_size": MOST_TOKENS_IN_A_BATCH,
    "enable_mixed_chunk": True,
    "random_seed": 0,
}
_FILES = {
    "config.json": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 64,
    },
    "tokenizer.json": {
        "added_tokens": [],
        "model": {
            "type": "WordLevel",
            "vocab": {f"w{n}": n for n in range(128)},
            "unk_token": "w0",
        },
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"},
}


def write(folder="model"):
    Path(folder).mkdir(exist_ok=True)
    for name, content in _FILES.items():
        Path(folder, name).write_text(json.dumps(content))
    return str(Path(folder).resolve())
