"""What the lab measures on: a toy model, a reward, the exact gradient of its mean, and rollouts.

A completion is L tokens from a vocabulary of V, written in blocks of B. A prompt gets g of them.
"""

import math
from dataclasses import dataclass, fields, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import spg
from examples.toy import Toy, gradient, rank, sampler_distribution, sequences
from tasks import InputError


@dataclass
class Lab:
    """The lab's flags."""

    models: int = spg.flag("lab", 20, "random models, over which the error bars are taken", least=2)
    rounds: int = spg.flag("lab", 16, "batches of 16 groups of 6 rollouts, per model", least=2)
    seed: int = spg.flag("lab", 0, "the first model's seed; the others count up from it")
    pretrain_steps: int = spg.flag(
        "lab", 150, "steps of ordinary masked training; 0 leaves the weights random"
    )
    vocabulary: int = spg.flag("lab", 2, "V: tokens to choose from", least=2)
    gen_length: int = spg.flag("lab", 9, "L: tokens per completion", least=2)
    block_length: int = spg.flag("lab", 3, "B: tokens per block", least=1)
    denoise_steps: int = spg.flag("lab", 0, "forward passes per completion; 0 means L")
    temperature: float = spg.flag("lab", 0.9, "the sampler's", least=0.1)
    light_masking: float = spg.flag("lab", 0.15, "chance of masking each token of earlier blocks")

    def settings(self) -> spg.Settings:
        """Check the flags, and make the settings that a loss sees. The rest are the paper's."""
        for flag in fields(self):
            least, _ = flag.metadata["range"]
            if not least <= getattr(self, flag.name) < math.inf:
                raise InputError(f"{spg.dashed(flag)} must be a finite number of at least {least}")

        settings = spg.Settings(
            gen_length=self.gen_length,
            block_length=self.block_length,
            denoise_steps=self.denoise_steps or self.gen_length,
            temperature=self.temperature,
            light_masking=self.light_masking,
            updates=1,  # The model never takes a step.
        )
        spg.check_settings(settings)

        # The exact sampler tries V^B draws from each of about V^L states.
        bits = (self.gen_length + self.block_length) * math.log2(self.vocabulary)
        if bits > 20:
            raise InputError(
                "too large to enumerate: lower --gen-length, --block-length or --vocabulary"
            )
        return settings


@dataclass
class Case:
    model: Toy
    settings: spg.Settings
    exact: Tensor  # (weights,): the gradient of the expected reward
    rollouts: Tensor  # (rounds, prompts * g, L)
    rewards: Tensor  # (rounds, prompts, g)


def make_case(lab: Lab, seed: int) -> Case:
    settings = replace(lab.settings(), seed=seed)
    stream = torch.Generator().manual_seed(10**6 + seed)  # apart from the weights' own stream
    every = sequences(lab.gen_length, lab.vocabulary)

    # Make the model. One that gets no pretraining must be sharp from the start.
    sharpness = 1.0 if lab.pretrain_steps else 3.0
    model = Toy(lab.gen_length, lab.vocabulary, seed, sharpness)
    pretrain(model, every, lab.pretrain_steps, stream)

    # The expected reward is a finite sum, so autograd gives the exact policy gradient.
    chance = sampler_chances(model, settings)  # (V^L,)
    reward = random_reward(every, chance, stream)  # (V^L,)
    exact = gradient((chance * reward).sum(), model)

    # The estimators get only rollouts, from the real sampler.
    count = lab.rounds * settings.prompts * settings.group_size
    rollouts = roll_out(model, settings, count, stream)
    rewards = reward[rank(rollouts, lab.vocabulary)]
    return Case(
        model=model,
        settings=settings,
        exact=exact,
        rollouts=rollouts.view(lab.rounds, -1, lab.gen_length),
        rewards=rewards.view(lab.rounds, settings.prompts, settings.group_size),
    )


def random_score(every: Tensor, stream: torch.Generator) -> Tensor:
    """Add up a random term for each pair of tokens, so that no token is good alone.

    every (V^L, L) -> (V^L,), with mean 0 and standard deviation 1
    """
    x = F.one_hot(every).flatten(1).float()  # (V^L, L * V)
    features = x.shape[1]
    pair_terms = torch.randn(features, features, generator=stream)
    score = ((x @ pair_terms) * x).sum(-1)
    return (score - score.mean()) / score.std()


def pretrain(model: Toy, every: Tensor, steps: int, stream: torch.Generator) -> None:
    """Fit a random distribution under random masks. This draws the orders of unmasking together."""
    teacher = (2.5 * random_score(every, stream)).softmax(0)  # (V^L,)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    for _ in range(steps):
        # Draw a batch from the teacher, and mask each row at a rate of its own.
        x = every[torch.multinomial(teacher, 128, replacement=True, generator=stream)]
        noise = torch.rand(x.shape, generator=stream)
        rate = torch.rand(len(x), 1, generator=stream)
        is_masked = noise < rate

        # Learn to restore the masked tokens.
        logits = model(x.masked_fill(is_masked, model.mask_id), at=is_masked)
        loss = F.cross_entropy(logits, x[is_masked])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def sampler_chances(model: Toy, settings: spg.Settings) -> Tensor:
    """The chance that a rollout is each of the sequences. -> (V^L,)"""
    return sampler_distribution(
        model, settings.denoise_steps, settings.block_length, settings.temperature
    )


def random_reward(every: Tensor, chance: Tensor, stream: torch.Generator) -> Tensor:
    """1 above a threshold on a random score, set so that about half the rollouts earn it."""
    worst_first = random_score(every, stream).argsort()
    standing = worst_first.argsort()  # 0 for the worst sequence

    # Cut where the chance of falling below is nearest a half. The best sequence is always above.
    chance_below = chance[worst_first].cumsum(0)[:-1]
    threshold = (chance_below - 0.5).abs().argmin()
    return (standing > threshold).float()


def roll_out(model: Toy, settings: spg.Settings, count: int, stream: torch.Generator) -> Tensor:
    """Complete the empty prompt `count` times. -> (count, L)"""
    seeds = torch.randint(2**31, (count,), generator=stream).tolist()
    return spg.generate(
        model,
        prompts=[[] for _ in seeds],
        gen_length=settings.gen_length,
        denoise_steps=settings.denoise_steps,
        block_length=settings.block_length,
        temperature=settings.temperature,
        seeds=seeds,
    )
