"""SPG on real pretrained weights, with no GPU: teach a BERT-style model to continue openings in a positive tone.

    python -m examples.masked_lm                                  # DistilBERT
    python -m examples.masked_lm --model FacebookAI/roberta-base

A masked language model already guesses the tokens behind masks, so it needs only a wrapper. The reward is a sentiment
classifier's probability of "positive". It pays nothing for sense or variety: read the samples as well as the score.
"""

from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import spg
from tasks import Problem, Task, loader, read_problems

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRAIN = "movie food service book room staff show game music trip city weather car phone class story ending driver"
TEST = "hotel concert meeting flight coffee lecture beach doctor"


class Denoiser(nn.Module):
    """What spg.py asks of a model: logits at the positions `at`, and three numbers."""

    def __init__(self, bert: Any, tokenizer: Any) -> None:
        super().__init__()
        self.bert, self.cls_id, self.context = bert.eval(), tokenizer.cls_token_id, 500  # eval: no dropout
        self.mask_id, self.eos_id = tokenizer.mask_token_id, tokenizer.sep_token_id
        bert.get_input_embeddings().requires_grad_(False)  # a third of the weights, of which few would ever be used

    def forward(self, ids: Tensor, is_real: Tensor, at: Any, cache: Any = None) -> Tensor:
        """The model expects [CLS] text [SEP] from position 0. So move each row's padding from the left to the right."""
        T, padding = ids.shape[1], (~is_real).sum(-1, keepdim=True)
        columns = torch.arange(T + 2, device=ids.device)
        framed = nn.functional.pad(ids, (1, 1), value=self.eos_id).gather(1, (columns + padding).clamp(max=T + 1))
        framed[:, 0] = self.cls_id
        # Picking out the positions just before the vocabulary's matrix spares most of the head's work.
        moved = (at[0], at[1] + 1 - padding[at[0], 0])
        with self.bert.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][moved]):
            return self.bert(input_ids=framed, attention_mask=columns < T + 2 - padding).logits


@cache
def load(name: str, kind: Any) -> tuple[Any, Any]:
    with spg.reading(f"the model {name}"):
        model = kind.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False)


@torch.no_grad()
def positivity(problem: Problem, text: str) -> float:
    judge, tokenizer = load(JUDGE, AutoModelForSequenceClassification)
    inputs = tokenizer(f"{problem['opening']} {text}", return_tensors="pt", truncation=True)
    return judge(**inputs).logits.softmax(-1)[0, judge.config.label2id["POSITIVE"]].item()


def openings(subjects: str) -> list[Problem]:
    return [
        {"opening": " ".join(words)} for words in product(("the", "our"), subjects.split(), ("was", "is", "seemed"))
    ]


SETTINGS = dict(rounds=40, prompts=4, updates=1, gen_length=8, block_length=4, temperature=1.0, light_masking=0.0)
TASK = Task(
    "positive",
    loader(lambda: openings(TRAIN), lambda: openings(TEST), lambda row: {"opening": row["opening"]}),
    prompt=lambda problem: problem["opening"],
    reward=positivity,
    is_correct=lambda problem, text: positivity(problem, text) > 0.5,
    defaults=SETTINGS | dict(model="distilbert/distilbert-base-uncased", lr=2e-5, eval_every=0, save_every=50),
    figures=lambda problems, texts: {"distinct_share": len(set(texts)) / len(texts)},
)


def main(argv: list[str] | None = None) -> dict[str, Any]:
    settings = spg.parse_flags(TASK, argv)[1]
    with spg.one_line_failures(settings):
        spg.check_settings(settings)
        if settings.cache or settings.adapter or settings.tiny:
            raise spg.InputError("--cache, --adapter and --tiny do not apply to a masked language model")
        bert, tokenizer = load(settings.model, AutoModelForMaskedLM)
        load(JUDGE, AutoModelForSequenceClassification)
    summary = spg.train(TASK, Denoiser(bert, tokenizer), tokenizer, settings=settings)
    for row in read_problems(Path(summary["settings"]["out"], "generations.jsonl"))[::4] if spg.RANK == 0 else []:
        spg.say(f"  {row['problem']['opening']} | {row['completion']}")
    return summary


if __name__ == "__main__":
    main()
