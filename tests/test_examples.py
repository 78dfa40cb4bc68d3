"""Every script in examples/ runs, on tiny models and data that are made here."""

import json
import random
import runpy
import subprocess
import sys
import types
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

import hf_samplers

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
WORDS = [f"w{number}" for number in range(40)]
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
IDS = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1}
STEPS = 3
TRAINING = (
    f"--use_cpu --bf16 false --max_steps {STEPS} --optim sgd --learning_rate 0.1 --logging_steps 1 "
    "--disable_tqdm true"
)
BUDGET = "--max_tokens_per_batch 128 --gradient_accumulation_steps 4"


def texts(count, longest=30, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(2, longest))) for _ in range(count)]


def write_rows(path, /, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def word_tokenizer():
    vocabulary = {word: number for number, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=128, **special)


def save(model, processor=None):
    model.save_pretrained("model")
    (processor or word_tokenizer()).save_pretrained("model")
    return model


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    tf.set_seed(0)


@pytest.fixture
def llama():
    return save(tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, **IDS)))


@pytest.fixture
def bert():
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return save(tf.BertModel(tf.BertConfig(**SIZES, **IDS, **no_dropout))).eval()


@pytest.fixture
def run(monkeypatch):
    """Runs a script on the saved model, and returns the script's variables."""

    def run_script(name, arguments, *more):
        path = str(EXAMPLES / f"{name}.py")
        monkeypatch.setattr(sys, "argv", [path, "--model", "model", *arguments.split(), *more])
        tf.set_seed(0)
        return types.SimpleNamespace(**runpy.run_path(path, run_name="__main__"))

    return run_script


def weights(model):
    if isinstance(model, str):
        model = tf.AutoModelForCausalLM.from_pretrained(model)
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_same_update(ours, stock, start):
    update = (weights(stock) - weights(start)).norm()
    assert (weights(ours) - weights(stock)).norm() < 1e-3 * update


def logged(trainer, name):
    values = [entry[name] for entry in trainer.state.log_history if name in entry]
    assert len(values) == STEPS and np.isfinite(values).all()
    return values


def test_each_script_has_a_test():
    assert [
        path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()
    ] == []


def test_demo():
    result = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith("from the uninterrupted run's weights: 0.0\n")


def test_finetune(run, llama, monkeypatch):
    write_rows("rows.jsonl", text=texts(60))
    arguments = f"--data rows.jsonl {TRAINING} --lr_scheduler_type constant --output_dir"
    run("finetune", f"{arguments} whole")
    run("finetune", f"{arguments} resumed --max_steps 1")
    run("finetune", f"{arguments} resumed --learning_rate 0")  # a fresh run would learn nothing
    assert weights("resumed").equal(weights("whole"))
    monkeypatch.setattr(hf_samplers, "SortishTrainer", tf.Trainer)
    run("finetune", f"{arguments} stock")
    assert_same_update("whole", "stock", llama)


def test_classification(run, bert, monkeypatch):
    write_rows("rows.jsonl", text=texts(60), label=["yes", "no", "maybe"] * 20)
    ours = run("classification", f"--data rows.jsonl {TRAINING} --output_dir ours")
    assert logged(ours.trainer, "useful_share")[-1] == 1
    monkeypatch.setattr(hf_samplers, "SortishTrainer", tf.Trainer)
    stock = run("classification", f"--data rows.jsonl {TRAINING} --output_dir stock")
    assert ours.output.predictions.shape == (6, 3)
    np.testing.assert_allclose(ours.output.predictions, stock.output.predictions, atol=1e-5)


def test_dpo(run, llama, monkeypatch):
    trl = pytest.importorskip("trl")
    chosen, rejected = ([f" {text}" for text in texts(32, 6, seed)] for seed in (1, 2))
    write_rows("rows.jsonl", prompt=texts(32, 60), chosen=chosen, rejected=rejected)
    ours = run("dpo", f"--data rows.jsonl {TRAINING} --output_dir ours")
    assert logged(ours.trainer, "shared_token_share")[-1] > 0.35
    monkeypatch.setattr("hf_samplers.trl.DPOTrainer", trl.DPOTrainer)
    run("dpo", f"--data rows.jsonl {TRAINING} --output_dir stock")
    assert_same_update("ours", "stock", llama)


def test_grpo(run, llama, monkeypatch):
    trl = pytest.importorskip("trl")
    write_rows("rows.jsonl", prompt=[" ".join(WORDS[start:]) for start in range(8)])
    arguments = f"--data rows.jsonl {TRAINING} --max_completion_length 6 --output_dir"
    ours = run("grpo", f"{arguments} ours")
    # The first step that has any padding runs padded, whichever that is.
    assert sorted(logged(ours.trainer, "shared_token_share"))[1] > 0.7
    monkeypatch.setattr("hf_samplers.trl.GRPOTrainer", trl.GRPOTrainer)
    run("grpo", f"{arguments} stock")
    assert_same_update("ours", "stock", llama)


def test_sft_lora(run, llama, monkeypatch):
    trl = pytest.importorskip("trl")
    write_rows("rows.jsonl", text=texts(32))
    ours = run("sft_lora", f"--data rows.jsonl {TRAINING} --lora_dropout 0 --output_dir ours")
    assert logged(ours.trainer, "useful_share")[-1] == 1
    assert Path("ours/adapter_model.safetensors").exists()
    monkeypatch.setattr("hf_samplers.trl.SFTTrainer", trl.SFTTrainer)
    stock = run("sft_lora", f"--data rows.jsonl {TRAINING} --lora_dropout 0 --output_dir stock")
    assert_same_update(*(one.trainer.model.merge_and_unload() for one in (ours, stock)), llama)


def test_embedding_model(run, bert):
    pytest.importorskip("sentence_transformers")
    write_rows("rows.jsonl", question=texts(64, 10), answer=texts(64, seed=1))
    script = run("embedding_model", f"--data rows.jsonl --output_dir out --max_steps {STEPS}")
    # The first of three steps runs padded, and about half of each batch is padding.
    assert script.trainer.state.log_history[-1]["train_useful_share"] > 0.7
    assert not weights(tf.AutoModel.from_pretrained("out")).equal(weights(bert))


def test_embed(run, bert):
    rows = texts(20)
    write_rows("rows.jsonl", text=rows)
    run("embed", "--data rows.jsonl --output_dir out --max_tokens 64")
    result, tokenizer = datasets.load_from_disk("out/embedded"), word_tokenizer()
    assert list(result["text"]) == rows
    for row in result:
        total = bert(**tokenizer(row["text"], return_tensors="pt")).last_hidden_state[0].sum(dim=0)
        torch.testing.assert_close(torch.tensor(row["embedding"]), total / total.norm())


def test_mixture(run, llama):
    write_rows("long.jsonl", text=texts(100, 60))
    write_rows("short.jsonl", text=texts(100, 6))
    arguments = f"--data long.jsonl short.jsonl {TRAINING} --output_dir out --mixture_column source"
    script = run("mixture", arguments, "--mixture_shares", '{"long": 3, "short": 1}')
    logged(script.trainer, "loss")
    loader, tokens = script.trainer.get_train_dataloader(), np.zeros(2)
    for batch in loader:
        np.add.at(tokens, np.array(loader.row_ids) // 100, batch["attention_mask"].sum(1).numpy())
    assert tokens[0] / tokens.sum() == pytest.approx(0.75, abs=0.01)


def test_plain_loop(run, llama):
    write_rows("rows.jsonl", text=texts(40))
    whole = run("plain_loop", "rows.jsonl whole --max-tokens 128 --epochs 2")
    run("plain_loop", "rows.jsonl resumed --max-tokens 128")
    resumed = run("plain_loop", "rows.jsonl resumed --max-tokens 128 --epochs 2")
    assert weights(resumed.model).equal(weights(whole.model))
    assert not weights(whole.model).equal(weights(llama))


def test_streaming(run, llama):
    for shard in range(2):
        datasets.Dataset.from_dict({"text": texts(60, seed=shard)}).to_parquet(f"{shard}.parquet")
    arguments = f"--shards *.parquet {TRAINING} {BUDGET} --lr_scheduler_type constant --output_dir"
    run("streaming", f"{arguments} whole")
    run("streaming", f"{arguments} resumed --max_steps 1")
    run("streaming", f"{arguments} resumed --learning_rate 0")  # a fresh run would learn nothing
    assert weights("resumed").equal(weights("whole"))
    assert not weights("whole").equal(weights(llama))


def test_translation(run, capsys):
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(**sizes, **IDS, decoder_start_token_id=0)
    model = save(tf.T5ForConditionalGeneration(config))
    write_rows("rows.jsonl", source=texts(60), target=texts(60, 10, seed=1))
    arguments = f"--data rows.jsonl {TRAINING} {BUDGET} --generation_max_length 5 --output_dir out"
    script = run("translation", arguments)
    assert not weights(script.model).equal(weights(model))
    labels = [row[row > 0].tolist() for row in script.output.label_ids]
    assert labels == list(script.data["test"]["labels"]) and len(script.output.predictions) == 6
    assert capsys.readouterr().out.count("→") == 3


def test_speech(run, monkeypatch):
    Path("letters.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4}))
    tokenizer = tf.Wav2Vec2CTCTokenizer("letters.json")
    convolutions = {"conv_dim": (8, 8), "conv_stride": (16, 16), "conv_kernel": (16, 16)}
    model = tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(**SIZES, **convolutions, vocab_size=8))
    save(model, tf.Wav2Vec2Processor(tf.Wav2Vec2FeatureExtractor(), tokenizer))
    rng = np.random.RandomState(0)
    sounds = {f"{row}.flac": rng.randn(160 * rng.randint(20, 100)) for row in range(60)}
    seconds = [len(sound) / 16000 for sound in sounds.values()]
    write_rows("rows.jsonl", path=list(sounds), text=["ab ba"] * 60, duration=seconds)
    # soundfile is no dependency of the tests, and the script only reads files with it.
    reader = types.SimpleNamespace(read=lambda path: (sounds[path], 16000))
    monkeypatch.setitem(sys.modules, "soundfile", reader)
    budget = "--max_tokens_per_batch 2 --gradient_accumulation_steps 4"
    script = run("speech", f"--data rows.jsonl {TRAINING} {budget} --output_dir out")
    logged(script.trainer, "loss")
    assert np.isfinite(script.trainer.state.log_history[-1]["eval_loss"])
    sizes = [batch["input_values"].numel() for batch in script.trainer.get_train_dataloader()]
    assert 16000 < max(sizes) <= 2 * 16000


def test_vision_language(run):
    image = pytest.importorskip("PIL.Image")
    images = tf.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 16})
    processor = tf.Idefics3Processor(images, word_tokenizer(), image_seq_len=4)
    config = tf.Idefics3Config(
        vision_config={**SIZES, "image_size": 16, "patch_size": 4},
        text_config={**SIZES, **IDS},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    model = save(tf.Idefics3ForConditionalGeneration(config), processor)
    Path("images").mkdir()
    names = [f"{row}.png" for row in range(24)]
    for row, name in enumerate(names):
        image.new("RGB", (32, 16 + 16 * (row % 2)), (10 * row, 0, 0)).save(f"images/{name}")
    write_rows("images/metadata.jsonl", file_name=names, text=texts(24))
    budget = "--max_tokens_per_batch 400 --gradient_accumulation_steps 4"
    script = run("vision_language", f"--data images --longest_edge 32 {TRAINING} {budget}")
    logged(script.trainer, "loss")
    assert not weights(script.model).equal(weights(model))
    for batch in script.trainer.get_train_dataloader():
        tiles = batch["pixel_values"].flatten(2).any(dim=2).sum()
        assert batch["input_ids"].numel() + 16 * tiles <= 400


def test_multiple_choice(run, llama):
    choices = [texts(3, longest=3, seed=seed) for seed in range(9)]
    write_rows("data.jsonl", question=texts(9), choices=choices, answer=[1] * 9)
    script = run("multiple_choice", "--data data.jsonl --shots 2")
    batches = (
        {name: torch.tensor([row[name]]) for name in ("input_ids", "labels")} for row in script.rows
    )
    losses = np.array([llama(**one).loss.item() * (one["labels"] >= 0).sum() for one in batches])
    assert script.picked.tolist() == losses.reshape(7, 3).argmin(axis=1).tolist()
