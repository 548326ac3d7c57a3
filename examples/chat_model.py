"""Fine-tune a tiny chat model from JSON Lines with Transformers' Trainer: imported, tokenised, killed and resumed.

With MinIO running, and AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY set:

    python examples/chat_model.py prepare
    torchrun --nproc-per-node 2 examples/chat_model.py train --kill-at-step 70
    python examples/chat_model.py train

The chats ask for the opposite of a word. Model and tokenizer are made here, where you would call `from_pretrained`.
"""

import argparse
import json
import os
import random
import signal
from pathlib import Path

import tokenizers
import transformers
from transformers.trainer_utils import get_last_checkpoint

import objds
from objds.torch import Dataset
from objds.torch.transformers import Trainer

PAIRS = {"hot": "cold", "big": "small", "fast": "slow", "old": "new", "up": "down", "wet": "dry"}
OPPOSITES = PAIRS | {second: first for first, second in PAIRS.items()}
QUESTIONS = ["opposite of {}", "what is the opposite of {}", "please tell me what the opposite of {} is"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }} <eos> {% endgeneration %}{% else %}{{ message.content }} {% endif %}"
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def make_tokenizer():
    words = ["<pad>", "<eos>", "user", "assistant", *OPPOSITES, *sorted(set(" ".join(QUESTIONS).split()))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", chat_template=TEMPLATE
    )


def make_model(tokenizer):
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    special = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes, **special)
    )


def write_chats(path):
    choose = random.Random(0).choice
    with path.open("w") as file:
        for _ in range(1000):
            messages = []
            for word in (choose(list(OPPOSITES)) for _ in range(choose([1, 1, 2]))):
                messages.append({"role": "user", "content": choose(QUESTIONS).format(word)})
                messages.append({"role": "assistant", "content": OPPOSITES[word]})
            print(json.dumps({"messages": messages}), file=file)


def prepare(config, tokenizer):
    def tokenize(batch):
        return tokenizer.apply_chat_template(batch["messages"], return_assistant_tokens_mask=True)

    write_chats(path := Path("chats.jsonl"))
    objds.import_data(path, config, refresh=True)
    with objds.DataEditor(config) as edit:
        columns = [("input_ids", "int32", (None,)), ("assistant_masks", "uint8", (None,))]
        edit.add_column(columns, tokenize, workers=2)
    print(f"{config.get_length:,} chats")


class Kill(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def train(config, tokenizer, options):
    chats = Dataset(config)
    args = transformers.TrainingArguments(
        options.output,
        max_steps=150,
        learning_rate=0.01,
        save_steps=50,
        logging_steps=50,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(
        make_model(tokenizer),
        args,
        train_dataset=chats.select(range(900)),
        eval_dataset=chats.select(range(900, 1000)),
        processing_class=tokenizer,
        callbacks=[Kill(options.kill_at_step)],
        loader_options={"max_tokens": 256},
    )
    os.makedirs(options.output, exist_ok=True)
    checkpoint = get_last_checkpoint(options.output)
    trainer.train(resume_from_checkpoint=checkpoint)
    loss = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        right = sum(answer(trainer.model, tokenizer, word) == other for word, other in OPPOSITES.items())
        print(
            f"From {checkpoint or 'the start'}: loss {loss:.3f}, and {right} of {len(OPPOSITES)} answers right"
        )
    trainer.end()


def answer(model, tokenizer, word):
    chat = [{"role": "user", "content": QUESTIONS[1].format(word)}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=1)[0, -1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["prepare", "train"])
    parser.add_argument("--url", default="s3://objds/chats")
    parser.add_argument("--output", default="chat-model")
    parser.add_argument("--kill-at-step", type=int)
    options = parser.parse_args()
    config = objds.DataConfig.from_url(options.url)
    if options.job == "prepare":
        prepare(config, make_tokenizer())
    else:
        train(config, make_tokenizer(), options)
