"""Writes a tiny random model, its tokenizer, prompts and a reward into the working folder."""

from pathlib import Path

import pandas
import tokenizers
import transformers

WORDS = ["<pad>", "<eos>", "<unk>", *"abcdefgh", "user", "assistant", "system"]

splitter = tokenizers.Tokenizer(
    tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="<unk>")
)
splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=splitter, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
)
tokenizer.chat_template = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
tokenizer.save_pretrained("model")
config = transformers.LlamaConfig(
    vocab_size=16,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=64,
    pad_token_id=0,
    eos_token_id=1,
    bos_token_id=2,
)
transformers.LlamaForCausalLM(config).save_pretrained("model")

row = {
    "data_source": "toy",
    "prompt": [{"role": "user", "content": "a b c"}],
    "reward_model": {"style": "rule", "ground_truth": "a"},
}
rows = [{**row, "extra_info": {"index": index}} for index in range(16)]
pandas.DataFrame(rows).to_parquet("data.parquet")
Path("reward.py").write_text(
    "def compute_score(solution_str, **rest):\n    return float(solution_str.count('a'))\n"
)
