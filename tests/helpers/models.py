"""Small real models, data for them, and a trainer that notes what it trains on."""

import numpy as np
import torch
import transformers as tf
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence

from hf_samplers import SortishTrainer, SortishTrainingArguments

from .library import count_positions  # noqa: F401

VOCABULARY = 48
QUIET = {
    "use_cpu": True,
    "disable_tqdm": True,
    "save_strategy": "no",
    "dataloader_pin_memory": False,
}
# With these, a step moves each weight by exactly minus its gradient.
ONE_SGD_STEP = {
    "optim": "sgd",
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "max_steps": 1,
    "logging_steps": 1,
}
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def llama(kind=tf.LlamaForCausalLM, **config):
    torch.manual_seed(0)
    return kind(tf.LlamaConfig(**_SMALL, pad_token_id=0, **config))


def gpt2(dropout=0.0):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    return tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=VOCABULARY, **sizes, **drops))


def bert(kind=tf.BertForSequenceClassification, num_labels=3, dropout=0.0):
    torch.manual_seed(0)
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return kind(tf.BertConfig(**_SMALL, num_labels=num_labels, **drops))


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(vocab_size=VOCABULARY, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return tf.T5ForConditionalGeneration(config)


def _bart_like():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sides = {
        f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 1}
    return {"vocab_size": VOCABULARY, "d_model": 16, "dropout": 0.0, **sides, **tokens}


def bart(kind=tf.BartForConditionalGeneration):
    torch.manual_seed(0)
    return kind(tf.BartConfig(**_bart_like()))


def whisper():
    torch.manual_seed(0)
    config = tf.WhisperConfig(
        **_bart_like(), num_mel_bins=4, max_source_positions=50, begin_suppress_tokens=None
    )
    return tf.WhisperForConditionalGeneration(config)


def ctc(reduction):
    torch.manual_seed(0)
    drops = (
        "hidden_dropout",
        "activation_dropout",
        "attention_dropout",
        "final_dropout",
        "layerdrop",
    )
    config = tf.Wav2Vec2Config(
        **_SMALL,
        **dict.fromkeys(drops, 0.0),
        conv_dim=(8,),
        conv_kernel=(4,),
        conv_stride=(4,),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
        mask_time_prob=0,
        ctc_loss_reduction=reduction,
    )
    return tf.Wav2Vec2ForCTC(config)


def tokenizer():
    words = ["[PAD]", "[EOS]", "[MASK]"] + [f"w{n}" for n in range(3, VOCABULARY)]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[PAD]"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    specials = {"pad_token": "[PAD]", "eos_token": "[EOS]", "mask_token": "[MASK]"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **specials)


def uneven(rows, low=3, high=40, seed=0):
    return np.random.RandomState(seed).randint(low, high + 1, rows).tolist()


def tokens(lengths, seed=0):
    rng = np.random.RandomState(seed)
    return [rng.randint(3, VOCABULARY, length).tolist() for length in lengths]


def text_rows(lengths):
    ids = tokens(lengths)
    return Dataset.from_dict({"input_ids": ids, "labels": ids, "row": range(len(ids))})


def collate(rows):
    batch = {}
    for name in rows[0]:
        values = [torch.as_tensor(row[name]) for row in rows]
        if values[0].ndim == 0 or name == "input_features":
            batch[name] = torch.stack(values)
            continue
        # The last axis is the one that varies, also for multiple choice.
        padded = pad_sequence(
            [v.movedim(-1, 0) for v in values], True, -100 if name == "labels" else 0
        )
        batch[name] = padded.movedim(1, -1).contiguous()
        if name in ("input_ids", "input_values"):
            mask = pad_sequence([torch.ones(v.shape).movedim(-1, 0) for v in values], True)
            batch["attention_mask"] = mask.movedim(1, -1).long().contiguous()
    return batch


def first_linear(model):
    return next(one for one in model.modules() if isinstance(one, torch.nn.Linear | tf.Conv1D))


class Tally(list):
    """A dry run would undo what a loss adds to a plain list."""


def weights_of(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()]).numpy()


def arguments(folder, kind=SortishTrainingArguments, **options):
    return kind(str(folder), **{**QUIET, **options})


class Recording:
    """Notes the `row` column of each batch, and the learning rate of each step."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.remove_callback(tf.PrinterCallback)
        self.seen, self.rates = [], {}

    @property
    def substep(self):
        """Batches that this step has finished."""
        return sum(step == self.state.global_step for step, _ in self.seen)

    def _set_signature_columns_if_needed(self):
        super()._set_signature_columns_if_needed()
        self._signature_columns = list({*self._signature_columns, "row"})

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        inputs = dict(inputs)
        rows = inputs.pop("row").tolist()
        loss = super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        if model.training:
            step = self.state.global_step
            self.rates[step] = self.optimizer.param_groups[0]["lr"]
            # Only rows that reach the gradient count as trained on, which leaves out fillers.
            loss.register_hook(lambda grad: self.seen.append((step, rows if grad != 0 else [])))
        return loss


class RecordingTrainer(Recording, SortishTrainer):
    pass


class StopAt(tf.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def train(folder, data, options, resume=None, stop=None, model=llama, kind=RecordingTrainer):
    """One run, on whichever ranks call this."""
    trainer = kind(
        model=model(),
        args=arguments(folder, **options),
        train_dataset=data,
        data_collator=collate,
        callbacks=[StopAt(stop)],
    )
    trainer.train(resume_from_checkpoint=resume)
    state = trainer.state
    return {
        "seen": trainer.seen,
        "rates": trainer.rates,
        "weights": weights_of(trainer.model),
        "step": state.global_step,
        "max_steps": state.max_steps,
        "epoch": state.epoch,
        "last_rate": trainer.optimizer.param_groups[0]["lr"],
        "logs": state.log_history,
    }


def rows_of(*runs):
    """All rows that these ranks or runs trained on, step by step."""
    seen = sorted((entry for run in runs for entry in run["seen"]), key=lambda entry: entry[0])
    return [row for _, rows in seen for row in rows]
