"""Fine-tunes with the transformers Trainer, through sampled negatives. One line is lmtrain's.

python examples/hf_trainer.py distilbert/distilgpt2 mine.txt tuned
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import lmtrain

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("out")
parser.add_argument("--seq-len", type=int, default=256)
parser.add_argument("--lr", type=float, default=2e-4)
args = parser.parse_args()

tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model).float()
ids = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, args.seq_len, args.seq_len)]
held_out = max(1, len(rows) // 20)

lmtrain.use_sampled_loss(model, counts=ids.bincount())

settings = TrainingArguments(args.out, learning_rate=args.lr, num_train_epochs=1, per_device_train_batch_size=4)
trainer = Trainer(model, settings, train_dataset=rows[:-held_out], eval_dataset=rows[-held_out:])
print(f"perplexity before: {math.exp(trainer.evaluate()['eval_loss']):.2f}")  # evaluation uses the full softmax
trainer.train()
print(f"perplexity after: {math.exp(trainer.evaluate()['eval_loss']):.2f}")
trainer.save_model()
tokenizer.save_pretrained(args.out)
