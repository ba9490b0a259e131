"""SPG on real pretrained weights, even without a GPU: teach a BERT-style model a positive tone.

    python -m examples.masked_lm                                  # DistilBERT
    python -m examples.masked_lm --kl-weight 0                    # see it game its reward
    python -m examples.masked_lm --model FacebookAI/roberta-base

A masked language model already guesses the tokens behind masks, so it needs only a wrapper. It
continues openings such as "the hotel was", and the reward is a sentiment classifier's probability
of "positive". That pays nothing for sense or variety, so plain SPG learns to repeat a few cheerful
words. A loss of our own curbs that. The answers are in the run's generations.jsonl.
"""

import os
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import spg
from tasks import Problem, Task, get, loader

# ---- The model ----


class Denoiser(nn.Module):
    """What spg.py asks of a model: logits at the positions `at`, and three numbers."""

    def __init__(self, bert: Any, tokenizer: Any) -> None:
        super().__init__()
        self.mask_id = tokenizer.mask_token_id
        self.eos_id = tokenizer.sep_token_id
        self.context = bert.config.max_position_embeddings - 5  # `frame` takes 3, and RoBERTa 2

        self.bert = bert
        self.cls_id = tokenizer.cls_token_id
        self.full_stop = tokenizer.convert_tokens_to_ids(".")

        # Training only the top two layers halves the cost of an update.
        bert.requires_grad_(False)
        layers = next(module for module in bert.modules() if isinstance(module, nn.ModuleList))
        layers[-2:].requires_grad_(True)

    def forward(self, ids: Tensor, is_real: Tensor, at: tuple[Tensor, Tensor]) -> Tensor:
        """ids, is_real (n, T) -> the logits at `at`, which is (rows, columns)."""
        padding = (~is_real).sum(-1, keepdim=True)  # (n, 1)
        framed, is_attended = self.frame(ids, padding)

        # Framing moved each token left by its row's padding, and right by one for [CLS].
        rows, columns = at
        framed_columns = columns - padding[rows, 0] + 1

        def pick_positions(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0][rows, framed_columns]

        # Picking them out just before the vocabulary's matrix spares most of the head's work.
        head = self.bert.get_output_embeddings()
        with head.register_forward_pre_hook(pick_positions):
            return self.bert(input_ids=framed, attention_mask=is_attended).logits

    def frame(self, ids: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
        """Lay the rows out as the model met them in pretraining: as sentences, from position 0.

            ids       pad    pad  a  b
            framed    [CLS]  a    b  .  [SEP]  pad  pad

        Returns the framed ids, and which of them are not padding: (n, T + 3) each.
        """
        # Make room for [CLS], and end with a full stop and [SEP].
        framed = F.pad(ids, (1, 2), value=self.eos_id)
        framed[:, -2] = self.full_stop

        # Slide each row left over its padding.
        width = framed.shape[1]
        source = torch.arange(width, device=ids.device) + padding  # (n, T + 3)
        framed = framed.gather(1, source.clamp(max=width - 1))
        framed[:, 0] = self.cls_id
        return framed, source < width


def load(name: str, kind: Any) -> tuple[Any, Any]:
    """A model of this `kind` and its tokenizer, from the Hub or a folder."""
    try:
        model, report = kind.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"the model {name} cannot be loaded: {cause}") from error

    # transformers would go on, with random numbers in their place.
    if report["missing_keys"]:
        raise ValueError(f"the model {name} lacks weights, such as {min(report['missing_keys'])}")
    return model.float(), tokenizer


# ---- The loss ----


def loss_with_kl(
    model: spg.Model, batch: list[spg.Completion], update: spg.Update, start: spg.Model, kl: float
) -> spg.LossValue:
    """`spg.spg_loss`, plus `kl` times a KL term that holds the model near the frozen `start`.

    With d = log p_start - log p, the term is e^d - d - 1: zero where the two agree, and else more.
    It acts on completions with no advantage too, so none is skipped.
    """
    s = update.settings
    logp, is_masked, is_valid = spg.masked_logp(model, batch, update, spg.block_masks)
    lower = spg.elbo(logp, is_masked, is_valid)
    upper = spg.eubo(logp, is_masked, is_valid, s.beta)

    advantages = logp.new_tensor([completion.advantage for completion in batch])
    lengths = is_valid.sum(dim=-1)
    objective = spg.sandwich(lower, upper, advantages, lengths, s.omega)

    # Masks are seeded by their place in the run, so `start` scores the very same copies.
    start_logp, _, _ = spg.masked_logp(start, batch, update, spg.block_masks)
    d = start_logp - logp  # (m, N, L)
    per_copy = spg.mean_where(d.exp() - d - 1, is_masked & is_valid)  # (m, N)
    divergence = per_copy.mean(dim=0)
    penalty = kl * (lengths * divergence).sum()

    loss = (penalty - objective) / update.total_tokens
    return loss, {"elbo": lower, "eubo": upper, "kl": divergence}


# ---- The task ----

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# What the openings are about.
TRAIN = (
    "movie food service book room staff show game music "
    "trip city weather car phone class story ending driver"
)
TEST = "hotel concert meeting flight coffee lecture beach doctor"


@cache
def load_judge() -> tuple[Any, Any]:
    return load(JUDGE, AutoModelForSequenceClassification)


@cache
@torch.no_grad()
def judged(sentence: str) -> float:
    """The classifier's probability that a sentence is positive."""
    judge, tokenizer = load_judge()
    inputs = tokenizer(sentence, return_tensors="pt")
    if inputs.input_ids.shape[1] > judge.config.max_position_embeddings:
        raise ValueError("the sentence is too long for the classifier")
    probabilities = judge(**inputs).logits.softmax(-1)  # (1, labels)
    positive = judge.config.label2id["POSITIVE"]
    return probabilities[0, positive].item()


def positivity(problem: Problem, text: str) -> float:
    return judged(f"{problem['opening']} {text}.")


def openings(subjects: str) -> list[Problem]:
    phrases = product(("the", "our"), subjects.split(), ("was", "seemed"))
    return [{"opening": " ".join(words)} for words in phrases]


def variety(problems: list[Problem], texts: list[str]) -> dict[str, float]:
    """The reward would not mind one stock phrase for every opening, so watch for that."""
    return {"distinct_share": len(set(texts)) / len(texts)}


TASK = Task(
    name="positive",
    load=loader(
        train=lambda: openings(TRAIN),
        test=lambda: openings(TEST),
        parse=lambda row: {"opening": get(row, "opening")},
    ),
    prompt=lambda problem: problem["opening"],
    reward=positivity,
    is_correct=lambda problem, text: positivity(problem, text) > 0.5,
    figures=variety,
    defaults={
        "model": "distilbert/distilbert-base-uncased",
        "rounds": 20,
        "prompts": 4,
        "updates": 1,
        "lr": 1e-4,
        "kl_weight": 0.1,
        "light_masking": 0.0,
        "gen_length": 4,
        "block_length": 2,
        "denoise_steps": 4,
        "temperature": 1.0,
        "eval_every": 0,
        "save_every": 50,
    },
)


# ---- The command ----


@dataclass
class Settings(spg.Settings):
    # The task's defaults give it 0.1. The 0 here is for a stored run that has no such setting.
    kl_weight: float = spg.flag("method", 0.0, "how hard to hold the model near its pretraining")


def main(argv: list[str] | None = None) -> dict[str, Any]:
    _, settings = spg.parse_flags(TASK, argv, kind=Settings, has_model=True)

    # Load both models now, so that any fault shows before training.
    with spg.one_line_failures(settings):
        bert, tokenizer = load(settings.model, AutoModelForMaskedLM)
        load_judge()
    device = f"cuda:{os.getenv('LOCAL_RANK', '0')}" if torch.cuda.is_available() else "cpu"
    model = Denoiser(bert, tokenizer).to(device)

    loss: spg.Loss = spg.spg_loss
    if settings.kl_weight > 0:
        start = deepcopy(model).requires_grad_(False).eval()
        loss = partial(loss_with_kl, start=start, kl=settings.kl_weight)
    return spg.train(TASK, model, tokenizer, loss, settings=settings)


if __name__ == "__main__":
    main()
