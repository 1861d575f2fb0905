"""Measuring a draft: the prompts, the acceptance and its intervals, and what is stored of them."""
