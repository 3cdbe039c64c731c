"""The examples that take a published model, against transformers."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EXAMPLE = Path(__file__).parents[2] / "examples" / "gpt2.py"


def example(*flags, script=EXAMPLE):
    command = [sys.executable, script, *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True)


def greedy_text(folder, prompt, count):
    tokenizer = Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    tokens = torch.tensor([tokenizer.encode(prompt).ids])
    model = transformers.GPT2LMHeadModel.from_pretrained(folder).eval()
    written = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return tokenizer.decode(written[0].tolist())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A random GPT-2 over letters, as transformers saves it: in parts, under "transformer."."""
    folder = tmp_path_factory.mktemp("tiny")
    letters = "abcdefghijklmnopqrstuvwxyzĠĊ."
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_head": 4, "n_embd": 32, "vocab_size": len(letters), "n_positions": 32}
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.3, bos_token_id=None, eos_token_id=None
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder, max_shard_size="50KB")
    return folder


def test_the_published_gpt2_writes_what_transformers_writes():
    try:
        wanted = ["config.json", "tokenizer.json", "model.safetensors"]
        folder = snapshot_download("openai-community/gpt2", allow_patterns=wanted)
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face hub cannot be reached")
    prompt = "The capital of France is Paris. The capital of Germany is"
    result = example("--mesh", "model=3", "--prompt", prompt, "--tokens", 24)
    assert result.stdout == greedy_text(folder, prompt, 24) + "\n", result.stderr
    assert "16753 + 16753 + 16751" in result.stderr
    assert result.stderr.endswith("programs compiled: 2\n")


@pytest.mark.parametrize("mesh, prompt", [("model=5", "a"), ("data=2,model=3", "some words")])
def test_a_saved_folder_writes_up_to_its_last_position(mesh, prompt, tiny):
    count = 32 - len(prompt)
    result = example("--model", tiny, "--mesh", mesh, "--prompt", prompt, "--tokens", count)
    assert result.stdout == greedy_text(tiny, prompt, count) + "\n", result.stderr


def test_fine_tuning_teaches_it_the_text(tiny, tmp_path):
    (tmp_path / "text").write_text("the quick brown fox. " * 20, "utf-16")
    result = example(
        *("--model", tiny, "--mesh", "data=2,model=2", "--finetune", tmp_path / "text"),
        *("--steps", 100, "--context", 24, "--rate", 0.01, "--prompt", "the qu", "--tokens", 14),
    )
    assert result.stdout == "the quick brown fox.\n", result.stderr


def test_the_pytorch_loop_teaches_it_the_text_and_saves_it(tiny, tmp_path):
    (tmp_path / "text").write_text("the quick brown fox. " * 20)
    result = example(
        *(tmp_path / "text", "--model", tiny, "--devices", 3, "--out", tmp_path / "out"),
        *("--steps", 100, "--context", 20, "--rate", 0.01),
        script=EXAMPLE.with_name("finetune_torch.py"),
    )
    assert "\nthe quick brown fox." in result.stdout, result.stderr
    assert greedy_text(tmp_path / "out", "the qu", 14) == "the quick brown fox."


def assert_one_line(result, cause):
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(f"error: .*{cause}.*\n", result.stderr)


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["--mesh", "3"], "not a mesh"),
        (["--prompt", ""], "prompt is empty"),
        (["--prompt", "a" * 32], "32 positions"),
        (["--temperature", "nan"], "--temperature"),
        (["--finetune", "no such file", "--context", 8], "No such file"),
        (["--finetune", EXAMPLE], "Lower --context"),
        (["--model", EXAMPLE.parent], "config.json"),
    ],
)
def test_a_bad_flag_gets_one_line(flags, cause, tiny):
    assert_one_line(example("--model", tiny, "--prompt", "a", "--tokens", 1, *flags), cause)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"model_type": "llama"}, "llama"),
        ({"n_layer": 3}, "no h.2.ln_1.weight"),
        ({"n_head": 5}, "impossible"),
    ],
)
def test_another_model_gets_one_line(change, cause, tiny, tmp_path):
    config = shutil.copytree(tiny, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_one_line(example("--model", config.parent, "--prompt", "a", "--tokens", 1), cause)
