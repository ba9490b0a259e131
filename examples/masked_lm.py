"""SPG on real pretrained weights, even without a GPU: teach a BERT-style model a positive tone.

    python -m examples.masked_lm                                  # DistilBERT
    python -m examples.masked_lm --model FacebookAI/roberta-base

A masked language model already guesses the tokens behind masks, so it needs only a wrapper. It
continues openings such as "the hotel was", and the reward is a sentiment classifier's probability
of "positive". That pays nothing for sense or variety: read the samples as well as the score.
"""

from functools import cache
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import spg
from spg_support.console import excerpt
from spg_support.model.gpu import LOCAL_RANK
from tasks import Problem, Task, loader

# ---- The model ----


class Denoiser(nn.Module):
    """What spg.py asks of a model: logits at the positions `at`, and three numbers."""

    def __init__(self, bert: Any, tokenizer: Any) -> None:
        super().__init__()
        self.mask_id = tokenizer.mask_token_id
        self.eos_id = tokenizer.sep_token_id
        self.context = 500

        self.bert = bert.eval()  # no dropout
        self.cls_id = tokenizer.cls_token_id
        self.full_stop = tokenizer.convert_tokens_to_ids(".")

        # Training only the top two layers halves the cost of an update.
        bert.requires_grad_(False)
        layers = next(module for module in bert.modules() if isinstance(module, nn.ModuleList))
        layers[-2:].requires_grad_(True)

    def forward(self, ids: Tensor, is_real: Tensor, at: Any, cache: Any = None) -> Tensor:
        """ids, is_real (n, T) -> the logits at `at`, which is (rows, columns)."""
        if cache is not None:
            raise spg.InputError("--cache does not apply to a masked language model")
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


@cache
def load(name: str, kind: Any) -> tuple[Any, Any]:
    """A model of this `kind` and its tokenizer, from the Hub or a folder."""
    with spg.reading(f"the model {name}"):
        model = kind.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return model, tokenizer


# ---- The task ----

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# What the openings are about.
TRAIN = (
    "movie food service book room staff show game music "
    "trip city weather car phone class story ending driver"
)
TEST = "hotel concert meeting flight coffee lecture beach doctor"


@cache
@torch.no_grad()
def judged(sentence: str) -> float:
    """The classifier's probability that a sentence is positive."""
    judge, tokenizer = load(JUDGE, AutoModelForSequenceClassification)
    inputs = tokenizer(sentence, return_tensors="pt", truncation=True)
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


SETTINGS = {
    "model": "distilbert/distilbert-base-uncased",
    "rounds": 20,
    "prompts": 4,
    "updates": 1,
    "lr": 1e-4,
    "light_masking": 0.0,
    "gen_length": 4,
    "block_length": 2,
    "denoise_steps": 4,
    "temperature": 1.0,
    "eval_every": 0,
    "save_every": 50,
}
TASK = Task(
    name="positive",
    load=loader(
        train=lambda: openings(TRAIN),
        test=lambda: openings(TEST),
        parse=lambda row: {"opening": row["opening"]},
    ),
    prompt=lambda problem: problem["opening"],
    reward=positivity,
    is_correct=lambda problem, text: positivity(problem, text) > 0.5,
    defaults=SETTINGS,
    figures=variety,
)


# ---- The command ----


def show(when: str, model: Denoiser, tokenizer: Any, s: spg.Settings) -> None:
    """Print how the model continues a few of the test openings."""
    texts = [problem["opening"] for problem in openings(TEST)[::7]]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    completions = spg.generate(model, prompts, s.gen_length, s.denoise_steps, s.block_length)

    spg.say(f"{when}:")
    for text, tokens in zip(texts, completions.tolist()):
        spg.say(f"  {text} | {excerpt(tokenizer.decode(tokens))}")


def main(argv: list[str] | None = None) -> dict[str, Any]:
    _, settings = spg.parse_flags(TASK, argv, has_model=True)

    # Check the flags, then load both models, so that any fault shows before training.
    with spg.one_line_failures(settings):
        spg.check_settings(settings)
        if settings.cache or settings.adapter or settings.tiny:
            raise spg.InputError(
                "--cache, --adapter and --tiny do not apply to a masked language model"
            )
        bert, tokenizer = load(settings.model, AutoModelForMaskedLM)
        load(JUDGE, AutoModelForSequenceClassification)
    device = f"cuda:{LOCAL_RANK}" if torch.cuda.is_available() else "cpu"
    model = Denoiser(bert, tokenizer).to(device)

    show("Before", model, tokenizer, settings)
    summary = spg.train(TASK, model, tokenizer, settings=settings)
    show("After", model, tokenizer, settings)
    return summary


if __name__ == "__main__":
    main()
