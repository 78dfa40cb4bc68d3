import numpy as np
import pytest
from datasets import Dataset, DatasetDict

from hf_samplers import SortishArgumentsMixin, SortishTrainerMixin

from ..helpers import models as m

st = pytest.importorskip("sentence_transformers")


class Trainer(SortishTrainerMixin, st.SentenceTransformerTrainer):
    pass


class Arguments(SortishArgumentsMixin, st.SentenceTransformerTrainingArguments):
    pass


def pairs(seed):
    anchors, positives = (
        [" ".join(f"w{token}" for token in row) for row in m.tokens(m.uneven(24, 2, 200, own), own)]
        for own in (seed, seed + 1)
    )
    return Dataset.from_dict({"anchor": anchors[:12] * 2, "positive": positives})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("data", [pairs(0), DatasetDict(a=pairs(2), b=pairs(4))])
def test_in_batch_negatives_end_with_their_own_trainers_weights(data, tmp_path):
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    m.bert().bert.save_pretrained(tmp_path)
    m.tokenizer().save_pretrained(tmp_path)
    ends = []
    for kind in (st.SentenceTransformerTrainer, Trainer):
        model = st.SentenceTransformer(str(tmp_path), device="cpu")
        seen = m.count_positions(m.first_linear(model))
        options = {"optim": "sgd", "learning_rate": 0.1, "per_device_train_batch_size": 6}
        args = m.arguments(
            tmp_path, Arguments, batch_sampler="no_duplicates", num_train_epochs=1, **options
        )
        start = m.weights_of(model)
        trainer = kind(model, args, data, data, loss=MultipleNegativesRankingLoss(model))
        trainer.train()
        losses = [own for name, own in trainer.evaluate().items() if name.endswith("loss")]
        ends.append((m.weights_of(model) - start, losses, sum(seen[2:])))
    assert np.linalg.norm(ends[1][0] - ends[0][0]) < 1e-3 * np.linalg.norm(ends[0][0])
    assert ends[1][1] == pytest.approx(ends[0][1], rel=1e-4)
    assert ends[1][2] < 0.7 * ends[0][2]  # after the first step, which runs padded
