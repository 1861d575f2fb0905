"""Attention for a decoding step on the torch path. It scores each page where it lies, and then joins a row's pages."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_ext.kernels.paged_attention import PAGE

_LEAST_DENSITY = 2 / 3
"""If fewer of the cache's first pages are needed, copying those out costs less than scoring them all."""


class PagePlan(NamedTuple):
    """The pages that a step scores."""

    pages: Tensor | slice
    owners: Tensor
    """[pages]: the row that each page belongs to. A page that no row sees belongs to one more row, which is dropped."""
    hidden: Tensor
    """[pages, 1, 1, PAGE]: the keys that the page's row doesn't see."""


def plan_pages(table: np.ndarray, first: np.ndarray, last: np.ndarray, device: torch.device) -> PagePlan:
    """Row r sees its tokens `first[r]` to `last[r]`, both included. `table[r]` lists its pages."""
    starts = PAGE * np.arange(last.max() // PAGE + 1)
    owners, numbers = np.nonzero((starts + PAGE > first[:, None]) & (starts <= last[:, None]))
    pages, tokens = table[owners, numbers], starts[numbers, None] + np.arange(PAGE)
    hidden = (tokens < first[owners, None]) | (tokens > last[owners, None])
    chosen: Tensor | slice = torch.from_numpy(pages).to(device)
    if len(pages) >= _LEAST_DENSITY * (count := int(pages.max()) + 1):
        all_owners, all_hidden = np.full(count, len(table)), np.ones((count, PAGE), bool)
        all_owners[pages], all_hidden[pages] = owners, hidden
        chosen, owners, hidden = slice(count), all_owners, all_hidden
    return PagePlan(chosen, torch.tensor(owners, device=device), torch.tensor(hidden, device=device)[:, None, None])


def attend_by_page(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: PagePlan,
    scale: float,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes what `attend_paged` does. The values may have another head size than the keys."""
    rows, owners = len(query), plan.owners
    grouped = torch.cat([query, query[:1]]).unflatten(1, (keys.shape[1], -1))
    scores = (grouped[owners] @ keys[plan.pages].mT).float().mul_(scale)
    if soft_cap:
        scores.div_(soft_cap).tanh_().mul_(soft_cap)
    page_peaks = scores.masked_fill_(plan.hidden, -torch.inf).amax(-1)
    peaks = scores.new_full(grouped.shape[:3], torch.finfo(torch.float32).min)
    peaks.scatter_reduce_(0, owners[:, None, None].expand_as(page_peaks), page_peaks, "amax")
    weights = scores.sub_(peaks[owners, ..., None]).exp_()
    totals = torch.zeros_like(peaks).index_add_(0, owners, weights.sum(-1))
    if sinks is not None:  # A sink is one more score in the softmax, with no value.
        totals += (sinks.view(peaks.shape[1:]) - peaks).exp()
    # The weights are normalised first, so that no sum of values can overflow fp16.
    by_page = weights.div_(totals[owners, ..., None]).to(values.dtype) @ values[plan.pages]
    mixed = scores.new_zeros(*peaks.shape, values.shape[3]).index_add_(0, owners, by_page.float())
    return mixed[:rows].flatten(1, 2).to(query.dtype)
