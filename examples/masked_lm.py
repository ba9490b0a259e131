"""SPG on real pretrained weights, with no GPU: teach a BERT-style model to continue openings in a positive tone.

    python -m examples.masked_lm                                  # DistilBERT
    python -m examples.masked_lm --model FacebookAI/roberta-base

A masked language model already guesses the tokens behind masks, so it needs only a wrapper. The reward is a sentiment
classifier's probability of "positive". It pays nothing for sense or variety: read the samples as well as the score.
"""

from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

import spg
from tasks import Problem, Task, loader

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TRAIN = "movie food service book room staff show game music trip city weather car phone class story ending driver"
TEST = "hotel concert meeting flight coffee lecture beach doctor"


class Denoiser(nn.Module):
    """What spg.py asks of a model: logits at the positions `at`, and three numbers."""

    def __init__(self, bert: Any, tokenizer: Any) -> None:
        super().__init__()
        self.bert, self.cls_id, self.context = bert.eval(), tokenizer.cls_token_id, 500  # eval: no dropout
        self.mask_id, self.eos_id = tokenizer.mask_token_id, tokenizer.sep_token_id
        self.full_stop = tokenizer.convert_tokens_to_ids(".")
        layers = next(module for module in bert.requires_grad_(False).modules() if isinstance(module, nn.ModuleList))
        layers[-2:].requires_grad_(True)  # Training only the top two layers halves the cost of an update.

    def forward(self, ids: Tensor, is_real: Tensor, at: Any, cache: Any = None) -> Tensor:
        """The model knows `[CLS] a sentence . [SEP]`, from position 0. So frame each row, and pad it on the right."""
        T, padding = ids.shape[1], (~is_real).sum(-1, keepdim=True)
        columns, framed = torch.arange(T + 3, device=ids.device), nn.functional.pad(ids, (1, 2), value=self.eos_id)
        framed[:, -2] = self.full_stop
        framed = framed.gather(1, (columns + padding).clamp(max=T + 2))
        framed[:, 0] = self.cls_id
        # Picking out the positions just before the vocabulary's matrix spares most of the head's work.
        moved = (at[0], at[1] + 1 - padding[at[0], 0])
        with self.bert.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][moved]):
            return self.bert(input_ids=framed, attention_mask=columns < T + 3 - padding).logits


@cache
def load(name: str, kind: Any) -> tuple[Any, Any]:
    with spg.reading(f"the model {name}"):
        model = kind.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        return model, AutoTokenizer.from_pretrained(name, trust_remote_code=False)


@cache
@torch.no_grad()
def judged(sentence: str) -> float:
    judge, tokenizer = load(JUDGE, AutoModelForSequenceClassification)
    logits = judge(**tokenizer(sentence, return_tensors="pt", truncation=True)).logits
    return logits.softmax(-1)[0, judge.config.label2id["POSITIVE"]].item()


def positivity(problem: Problem, text: str) -> float:
    return judged(f"{problem['opening']} {text}.")


def openings(subjects: str) -> list[Problem]:
    return [{"opening": " ".join(words)} for words in product(("the", "our"), subjects.split(), ("was", "seemed"))]


SETTINGS = dict(rounds=20, prompts=4, updates=1, gen_length=4, block_length=2, temperature=1.0, light_masking=0.0)
TASK = Task(
    "positive",
    loader(lambda: openings(TRAIN), lambda: openings(TEST), lambda row: {"opening": row["opening"]}),
    prompt=lambda problem: problem["opening"],
    reward=positivity,
    is_correct=lambda problem, text: positivity(problem, text) > 0.5,
    defaults=SETTINGS
    | dict(model="distilbert/distilbert-base-uncased", denoise_steps=4, lr=1e-4, eval_every=0, save_every=50),
    figures=lambda problems, texts: {"distinct_share": len(set(texts)) / len(texts)},
)


def show(when: str, model: Denoiser, tokenizer: Any, s: spg.Settings) -> None:
    texts = [problem["opening"] for problem in openings(TEST)[::7]]
    prompts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
    rows = spg.generate(model, prompts, s.gen_length, s.denoise_steps, s.block_length).tolist()
    spg.say("\n  ".join([f"{when}:", *(f"{text} | {tokenizer.decode(row)}" for text, row in zip(texts, rows))]))


def main(argv: list[str] | None = None) -> dict[str, Any]:
    settings = spg.parse_flags(TASK, argv)[1]
    with spg.one_line_failures(settings):
        spg.check_settings(settings)
        if settings.cache or settings.adapter or settings.tiny:
            raise spg.InputError("--cache, --adapter and --tiny do not apply to a masked language model")
        bert, tokenizer = load(settings.model, AutoModelForMaskedLM)
        load(JUDGE, AutoModelForSequenceClassification)
    model = Denoiser(bert, tokenizer)
    show("Before", model, tokenizer, settings)
    summary = spg.train(TASK, model, tokenizer, settings=settings)
    show("After", model, tokenizer, settings)
    return summary


if __name__ == "__main__":
    main()
