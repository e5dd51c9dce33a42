"""Teaches a small chat model to talk like Mara, a lighthouse keeper, and saves two LoRA adapters.

It stands in for your own training run, and uses nothing of Paddock's. The replies in pairs.jsonl
and held-out.jsonl are model-written.
"""

import json
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, get_constant_schedule_with_warmup

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAVED_STEPS = (3, 30)  # one checkpoint has hardly begun to learn, and the other has finished
BATCH_SIZE = 4
NOT_LEARNED = -100  # the label of a token that transformers leaves out of the loss

random.seed(0)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE)
base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
schedule = get_constant_schedule_with_warmup(optimizer, num_warmup_steps=8)


def batch_of(pairs):
    """The model reads each question with its chosen reply, and learns only the reply."""
    questions = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": pair["prompt"]}],
            add_generation_prompt=True,
            tokenize=False,
        )
        for pair in pairs
    ]
    replies = [pair["chosen"] + tokenizer.eos_token for pair in pairs]
    batch = tokenizer(
        questions, replies, padding=True, return_token_type_ids=True, return_tensors="pt"
    )
    is_reply = batch.pop("token_type_ids") == 1
    return {**batch, "labels": batch["input_ids"].where(is_reply, NOT_LEARNED)}


pairs = [json.loads(line) for line in Path("pairs.jsonl").read_text().splitlines()]
for step in range(1, max(SAVED_STEPS) + 1):
    loss = model(**batch_of(random.sample(pairs, BATCH_SIZE))).loss
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    if step in SAVED_STEPS:
        model.save_pretrained(folder := f"mara/checkpoint-{step}")
        print(f"Saved {folder}, with a training loss of {loss.item():.2f}")
    elif step % 5 == 0:
        print(f"Step {step} of {max(SAVED_STEPS)}")
