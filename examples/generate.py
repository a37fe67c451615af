"""Generate text with SmolLM2 through torch.compile. Needs `pip install torch transformers`."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
parser.add_argument("--check", action="store_true", help="compare with eager PyTorch's text")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
if tokenizer.chat_template:
    chat = [{"role": "user", "content": options.prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
else:
    inputs = tokenizer(options.prompt, return_tensors="pt")


def generate():
    tokens = model.generate(**inputs, max_new_tokens=options.tokens, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


expected = generate() if options.check else None
model.forward = torch.compile(model.forward, backend="fuser")
text = generate()
print(text)
if options.check and text != expected:
    raise SystemExit(f"eager PyTorch wrote something else: {expected}")
