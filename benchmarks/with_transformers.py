"""transformers' own entry points on the mesh, over the same on the CPU, each in a fresh process.

Run with a device, and cases as work,shape,dtype, it answers with a line of JSON.
"""

import json
import resource
import statistics
import sys
import tempfile
import time

# Layers, width, hidden units, heads, key heads and words.
SHAPES = {
    "smollm2": (30, 576, 1536, 9, 3, 49_152),
    "llama-1b": (16, 2048, 8192, 32, 8, 128_256),
    "narrow": (32, 32, 64, 4, 2, 128),  # its arithmetic costs next to nothing
    "tiny": (2, 16, 32, 4, 2, 128),
}
CASES = {
    "a token of generate(), SmolLM2-135M": ("generate", "smollm2", "float32"),
    "the same, Llama-3.2-1B, bfloat16": ("generate", "llama-1b", "bfloat16"),
    "the host's share of a 32-layer step": ("host", "narrow", "float32"),
    "the same, under torch.compile": ("host-compiled", "narrow", "float32"),
    "50 LoRA steps of changing lengths": ("lora", "smollm2", "float32"),
}


def llama(shape, dtype):
    import torch
    import transformers

    names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
    sizes = dict(zip((*names, "num_key_value_heads", "vocab_size"), SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))


def placed(model, device, axis, devices):
    if device == "cpu":
        return model
    import shardwise as sw
    import shardwise.torch as swt

    return swt.shard_module(
        model, sw.Mesh({axis: devices}), "tensor" if axis == "model" else "fsdp"
    )


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def token_seconds(model, device):
    """A long request less a short one, so that the prompts do not count. No two are as long."""
    import torch

    model = placed(model.eval(), device, "model", 2)

    def request(prompt, count):
        tokens = torch.arange(3, 3 + prompt)[None].to(model.device)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return timed(lambda: model.generate(tokens, **lengths, pad_token_id=0).cpu())

    request(4, 4), request(5, 4)
    return (request(6, 68) - request(7, 4)) / 64


def host_seconds(model, device, is_compiled=False):
    import torch

    torch.set_num_threads(1)
    forward = model = placed(model, device, "data", 1)
    if is_compiled and device == "mesh":
        forward = torch.compile(model, backend="shardwise")
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        tokens = torch.randint(128, (2, 8)).to(model.device)
        loss = forward(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return statistics.median([timed(step) for _ in range(12)][4:])


def lora_seconds(model, device):
    """Trainer's whole run, compiling included. A batch has two rows, of 16 to 96 tokens."""
    import peft
    import torch
    import transformers

    steps = 50 if model.config.num_hidden_layers > 2 else 3
    rows = [torch.randint(128, (int(n),)) for n in torch.randint(16, 97, (2 * steps,))]
    model = placed(peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM")), device, "model", 2)

    def collate(batch):
        labels = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder, max_steps=steps, per_device_train_batch_size=2, **quiet
        )
        return timed(transformers.Trainer(model, arguments, collate, rows).train)


WORK = {
    "generate": token_seconds,
    "host": host_seconds,
    "host-compiled": lambda model, device: host_seconds(model, device, is_compiled=True),
    "lora": lora_seconds,
}

if __name__ == "__main__":
    device, *cases = sys.argv[1:]
    answers = []
    for work, shape, dtype in (case.split(",") for case in cases):
        seconds = WORK[work](llama(shape, dtype), device)
        peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        answers.append({"seconds": seconds, "rss": peak})
    print(json.dumps(answers))
