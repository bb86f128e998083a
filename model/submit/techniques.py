"""A config in words, for the README of an entry: what it uses, and why its scoring is valid."""

from model.settings import Settings

SKIPS = {"added": "U-net skips", "gated": "gated U-net skips", "dense": "dense connections"}
ROUNDING = {
    "nearest": "{bits}-bit rounding to the nearest step",
    "gptq": "{bits}-bit GPTQ, calibrated on training text within the training time",
    "trellis": "trellis-coded rounding with GPTQ's feedback along both sides of each matrix, "
    "calibrated on training text within the training time",
}
ALWAYS_VALID = (
    "Each token is scored once, by a distribution over the whole vocabulary that sums to 1. It "
    "depends only on the model file and on earlier tokens. No training text is read in scoring."
)
ADAPTERS_VALID = (
    "**Test-time training scores first.** A chunk of tokens is scored, and only then do the "
    "adapters take a step on it. That step changes later predictions alone. Each document starts "
    "with new adapters, and its chunks are cut by position, never by its length."
)
GLOBAL_VALID = (
    "**The global phases train on scored text only.** After a fixed number of documents, in the "
    "order of the file, all weights learn from those. None of them is scored again."
)
FITTED_VALID = (
    "**The fitted tilt is a mixture of distributions**, whose shares sum to 1: the model's, and "
    "those of the tokens that followed the same context before. Its few weights learn from a "
    "block of tokens only after all of that block is scored."
)
FIXED_VALID = (
    "**A tilt is added to the logits before the softmax**, so the result sums to 1. It is chosen "
    "from the context, with no look at the target."
)
TABLE_VALID = (
    "**The n-gram table is part of the model file.** It is counted from training text within the "
    "training time, and its bytes count against the cap."
)


def used(*parts: tuple[object, str]) -> str:
    return "; ".join(words for condition, words in parts if condition)


def section(settings: Settings, title: str) -> Settings:
    return {k.removeprefix(title): v for k, v in settings.items() if k.startswith(title)}


def network_words(model: Settings, recurs: bool) -> str:
    return used(
        (True, f"{model['layers']} layers of {model['width']}, context {model['seq_len']}"),
        (True, f"{model['heads']} heads over {model['kv_heads']} key/value head(s)"),
        (True, f"RoPE on {model['rope_dims']} dimensions"),
        (True, f"an MLP {model['mlp_mult']} times as wide, with {model['activation']}"),
        (
            recurs and model["loop_layers"] and model["loop_repeats"],
            f"depth recurrence, {model['loop_layers']} layer(s) run {model['loop_repeats']} more "
            "time(s)",
        ),
        (model["parallel_layers"], f"parallel residuals in {model['parallel_layers']} layer(s)"),
        (model["two_lanes"] and model["parallel_layers"], "two lanes"),
        (True, SKIPS.get(str(model["skips"]), f"skips of the kind {model['skips']}")),
        (model["own_value_layers"], "attention without a token's own value"),
        (model["head_gate"], "a gate on each head"),
        (model["smear"], "a gated smear" if model["smear_gate"] else "a smear"),
        (model["bigram_rows"], f"a hashed bigram table of {model['bigram_rows']} rows"),
        (model["value_layers"], "value embeddings"),
        (model["documents_apart"], "no attention across documents"),
    )


def training_words(train: Settings) -> str:
    return used(
        (True, f"Muon and AdamW, {train['batch_tokens']} tokens a step"),
        (train["polar_express"], "Polar Express"),
        (train["normalize_rows"], "row normalisation"),
        (train["short_context_until"] or train["medium_context_until"], "a growing context"),
        (train["ema_decay"], f"an average of the weights (EMA {train['ema_decay']})"),
        (train["qat_below"], "quantisation-aware training at the end"),
    )


def export_words(export: Settings) -> str:
    method = str(export["method"])
    return used(
        (True, ROUNDING.get(method, "rounding by {method}").format(**export)),
        (True, f"coded with {'ANS' if method == 'trellis' else str(export['coder']).upper()}"),
        (export["compact_script"], "a script that unpacks itself"),
    )


def scoring_words(scoring: Settings) -> str:
    fitted = scoring["fit_tilt"] and (scoring["tilt"] or scoring["memory"])
    return used(
        (scoring["by_document"], "document by document"),
        (True, f"a window that slides by {scoring['stride']} tokens"),
        (scoring["ttt_rank"], f"test-time training of adapters of rank {scoring['ttt_rank']}"),
        (scoring["ttt_rank"] and scoring["ttt_cache"], "cached keys and values"),
        (scoring["global_documents"], f"up to {scoring['global_phases']} global phase(s)"),
        (scoring["memory"], "a tilt from the document's own earlier text"),
        (scoring["tilt"], "a tilt from a stored n-gram table"),
        (fitted, "a tilt from long matches in earlier text; the tilts fit their own strength"),
    )


def techniques(settings: Settings) -> dict[str, str]:
    """By part of the recipe. The values of an edited script may be anything, so escape them."""
    recurs = settings["train.recurrence_from"] != 1
    return {
        "Network": network_words(section(settings, "model."), recurs),
        "Training": training_words(section(settings, "train.")),
        "Export": export_words(section(settings, "export.")),
        "Scoring": scoring_words(section(settings, "eval.")),
    }


def validity(settings: Settings) -> list[str]:
    """Paragraphs, for just those ways of scoring that the config has."""
    scoring = section(settings, "eval.")
    tilted = scoring["tilt"] or scoring["memory"]
    reasons = {
        ALWAYS_VALID: True,
        ADAPTERS_VALID: scoring["ttt_rank"],
        GLOBAL_VALID: scoring["global_documents"],
        FITTED_VALID if scoring["fit_tilt"] else FIXED_VALID: tilted,
        TABLE_VALID: scoring["tilt"],
    }
    return [reason for reason, holds in reasons.items() if holds]
