"""Figures of a model or a ranking, as functions of arrays. Start at `model_figures`."""
