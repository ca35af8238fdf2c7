"""Finds names in a file that may change attention's result, so that none is ignored in silence."""

import re

# By a word of a name, the option or tensor that it suggests.
SUGGESTIONS = {
    **dict.fromkeys(("causal", "iscausal"), "causal"),
    **dict.fromkeys(("window", "sliding"), "window"),
    **dict.fromkeys(("scale", "scaling", "scalar", "descale"), "scale"),
    **dict.fromkeys(("softcap", "softcapping", "cap"), "softcap"),
    **dict.fromkeys(("mask", "masks"), "mask"),
    **dict.fromkeys(("alibi", "slopes"), "alibi_slopes"),
    **dict.fromkeys(("sink", "sinks"), "sinks"),
    **dict.fromkeys(("seqlens", "seqused", "lens", "lengths", "indptr"), "cu_seqlens_q"),
    **{word: word for word in ("chunk", "layout", "bias", "dropout")},
}


def normalised(name: str) -> str:
    """`isCausal`, `Is-Causal` and `is causal` all give `is_causal`."""
    return "_".join(re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def suggested_by(name: str) -> str | None:
    words = normalised(name).split("_")
    if "rope" in words:  # q and k are already rotated
        return None
    return next((SUGGESTIONS[word] for word in words if word in SUGGESTIONS), None)
