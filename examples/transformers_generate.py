"""Generate from a left-padded batch with GPT-2, or with the model whose name or folder is given."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attn_dispatch

name = sys.argv[1] if len(sys.argv) > 1 else "openai-community/gpt2"
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)

attn_dispatch.register_transformers()
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="attn_dispatch").to(
    device
)

tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
prompts = ["The capital of France is", "Once upon a time, in a village by the sea, there lived"]
batch = tokenizer(prompts, padding=True, return_tensors="pt").to(device)
tokens = model.generate(**batch, max_new_tokens=20, do_sample=False, pad_token_id=tokenizer.pad_token_id)

print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")
print({name: counts.calls for name, counts in attn_dispatch.stats().items() if counts.calls})
