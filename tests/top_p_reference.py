"""Top-p by its definition, and a test of whether counts fit a distribution."""

import torch


def nucleus(probs, top_p):
    """The likeliest tokens, in order, until they hold top_p; renormalised."""
    kept, mass = torch.zeros(len(probs), dtype=torch.float64), 0.0
    for token in probs.argsort(descending=True).tolist():
        if mass >= top_p:
            break
        kept[token] = probs[token]
        mass += probs[token].item()
    return kept / kept.sum()


def fit(draws, expected):
    """The p-value of Pearson's chi-squared test; 0 if an impossible outcome was drawn."""
    counts, means = torch.bincount(draws, minlength=len(expected)).double(), expected * len(draws)
    if counts[expected == 0].any():
        return 0.0
    rare = (means < 10) & (means > 0)
    counts, means = (torch.cat([each[~rare], each[rare].sum()[None]]) for each in (counts, means))
    counts, means = counts[means > 0], means[means > 0]
    if len(means) == 1:
        return 1.0
    statistic = ((counts - means) ** 2 / means).sum()
    return torch.special.gammaincc(torch.tensor((len(means) - 1) / 2), statistic / 2).item()
