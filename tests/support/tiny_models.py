"""A tiny language model and a tokenizer of words, built from nothing."""

import pytest
import tokenizers
import torch
import transformers

pytest.importorskip("torch", minversion="2.6", reason="Transformers refuses an older torch")

WORDS = ["<pad>", "<eos>", "<unk>", "user", "assistant", *(f"w{number}" for number in range(59))]
CHAT = (
    "{% for message in messages %}{{ message.role }} {% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }} <eos> {% endgeneration %}{% else %}{{ message.content }} <eos> {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        initializer_range=0.3,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
        **sizes,
        **options,
    )
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(WORDS, range(len(WORDS)), strict=True)), "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", chat_template=CHAT
    )
