"""Our side of the h100 workload.

Run with a size and a case's name, it compiles that case and answers with a line of JSON.
"""

import dataclasses
import json
import re
import runpy
import sys
import time

import shardwise as sw
from h100_cases import CASES, HEAD_WIDTH
from planning import LLAMA

# The blocks in each stage, by the number of layers.
RESNET_DEPTHS = {14: [1, 1, 1, 1], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3]}


def mesh_of(case, hardware="h100"):
    axis = {"long-llama": "context", "qwen-moe": "expert"}.get(case.kind, "data")
    return sw.Mesh({axis: case.data, "model": case.model}, backend=sw.Hardware.named(hardware))


def staged_llama(case, mesh):
    example = runpy.run_path(str(LLAMA))
    size = example["Size"](layers=case.layers, **dataclasses.asdict(case.llama))
    return lambda: example["compile_step"](size, mesh, case.rows * case.data, case.length)


def torch_model(case):
    """Built from its configuration, with no weights. Only torch-llama has checkpoints."""
    import torch
    import transformers as hf

    if case.kind.endswith("llama"):
        architecture = hf.LlamaForCausalLM
        config = hf.LlamaConfig(
            num_hidden_layers=case.layers,
            hidden_size=case.llama.width,
            intermediate_size=case.llama.hidden,
            num_attention_heads=case.llama.width // HEAD_WIDTH,
            num_key_value_heads=case.llama.kv_heads,
            vocab_size=case.llama.words,
            max_position_embeddings=case.length,
        )
    elif case.kind == "qwen-moe":
        architecture = hf.Qwen3MoeForCausalLM
        config = hf.Qwen3MoeConfig(num_hidden_layers=case.layers, head_dim=HEAD_WIDTH)
    elif case.kind == "torch-gpt2":
        architecture = hf.GPT2LMHeadModel
        config = hf.GPT2Config(n_layer=case.layers, n_positions=case.length)
    else:
        architecture = hf.ResNetForImageClassification
        depths = RESNET_DEPTHS[case.layers]
        config = hf.ResNetConfig(depths=depths, num_labels=1000, image_size=case.length)
    with torch.device("meta"):
        model = architecture(config).train()
    if case.kind == "torch-llama":
        model.gradient_checkpointing_enable()
    return model


def staged_torch(case, mesh):
    """The step that `shardwise plan --autocast` traces, less its clipping. A fitted, long or sparse
    one has mixed precision instead, and is given nothing but the memory of the GPU."""
    import torch

    import shardwise.torch as swt
    from shardwise.torch._integrations import pretrained
    from shardwise.torch._models.staging import Step, on_device

    model = torch_model(case)
    layout = "tensor" if case.model > 1 else "fsdp"
    if case.kind == "torch-resnet":
        rows = tuple(mesh.shape)
        layout = {
            "*": (),
            "forward(pixel_values)": (rows, None, None, None),
            "forward(labels)": (rows,),
        }
    autocast, options = torch.bfloat16, {}
    if case.kind in ("fitted-llama", "long-llama", "qwen-moe"):
        autocast, options = None, {"memory_limit": mesh.backend.memory, "compute_dtype": autocast}
    if case.kind in ("long-llama", "qwen-moe"):
        layout = "axes"
    rows = 1 if case.kind == "long-llama" else case.rows * case.data
    swt.shard_module(model, mesh, layout, **options)
    batch = pretrained.example_batch(model, rows, case.length, trains=True)
    step = Step(model, sw.tree_map(on_device, batch), autocast=autocast)
    return lambda: sw.jit(step.function, donate=step.donated).compile(*step.arguments())


def staged(case, mesh):
    """A function that traces the case's step and gives its Program."""
    return (staged_llama if case.kind == "llama" else staged_torch)(case, mesh)


def compile_trifle():
    """Loads the plugin and its compiler. StateError if they are not installed."""
    mesh = sw.Mesh({"x": 1}, backend=sw.Hardware.named("h100"))
    sw.jit(lambda x: x + x).compile(sw.placeholder((8,), sw.float32, mesh, ())).vendor_peak_bytes()


def measure(case):
    program_of = staged(case, mesh_of(case))
    compile_trifle()
    start = time.perf_counter()
    program = program_of()
    compiled = program.vendor_peak_bytes()
    seconds = time.perf_counter() - start
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program.to_stablehlo())
    return {
        "planned": program.plan.peak_bytes,
        "compiled": compiled,
        "full_precision": sum("HIGHEST" in product for product in products),
        "seconds": seconds,
    }


if __name__ == "__main__":
    print(json.dumps(measure(CASES[sys.argv[1]][sys.argv[2]])))
