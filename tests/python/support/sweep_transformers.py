"""Compares attn_implementation="onchip" with eager attention, for every model type that can be built small.

Runs in float32 on the CPU. Prints a line for each type and then the counts, and exits with 1 if any type is wrong.
A star marks a case that differs from plain eager attention, and is compared with the differences in docs/migrating.md.
"""

import argparse
import collections
import gc
import inspect
import multiprocessing
import os
import re
import resource
import sys
import warnings
from unittest import mock

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a backbone on the hub

import torch
import transformers
from transformers import AttentionInterface

import onchip
from onchip.integrations.transformers import register
from small_models import (
    BATCH,
    LENGTH,
    MOST_PARAMETERS,
    RECIPES,
    build,
    class_of,
    count_parameters,
    model_types,
    possible_inputs,
    possible_inputs_with_images,
    small_config,
    unfilled,
)

MATCHED, REFUSED, UNBUILT, WRONG = "matched", "refused", "could not be built", "wrong"
# These agree with eager attention too, but that proves nothing.
UNUSED, BLIND = "never calls onchip", "insensitive to attention"
TOLERANCE = 1e-3
SECONDS, BYTES = 60, 6 * 2**30
PLACE = torch.arange(LENGTH)


def cases(model, inputs):
    """Gives names, and functions from a model to a list of tensors."""
    yield "unpadded", lambda model: forward(model, inputs)
    takes = inspect.signature(model.forward).parameters
    if "input_ids" not in inputs and "inputs_embeds" not in inputs:
        audio = inputs.get("input_values", inputs.get("input_features"))
        for length in set(() if audio is None or "attention_mask" not in takes else audio.shape[1:]):
            kept = torch.arange(length) < torch.tensor([[length], [2 * length // 3]])
            yield "padded", lambda model, kept=kept: forward(model, inputs | {"attention_mask": kept.long()})
        return
    right, left = torch.stack([PLACE >= 0, PLACE < 15]), torch.stack([PLACE >= 7, PLACE >= 0])
    yield "padded", lambda model: forward(model, inputs | {"attention_mask": right.long()}, right)
    yield "left-padded", lambda model: forward(model, inputs | {"attention_mask": left.long()}, left)
    packed = {"position_ids": torch.stack([PLACE % 19, torch.where(PLACE < 2, PLACE, PLACE - 2)])}
    packed |= {"use_cache": False} if "use_cache" in takes else {}
    if "position_ids" in takes:
        yield "packed", lambda model: forward(model, inputs | packed)
    if model.can_generate() and "input_ids" in inputs:
        yield "generated", lambda model: generate(model, inputs | {"attention_mask": left.long()})
    images = next((given for given in possible_inputs_with_images(model, inputs) if runs(model, given)), None)
    if images is not None:
        yield "images", lambda model: forward(model, images | {"attention_mask": right.long()}, right)
        yield "packed images", lambda model: forward(model, images | packed)
        yield "generated from images", lambda model: generate(model, images)


def runs(model, inputs):
    try:
        forward(model, inputs)
    except Exception:
        return False
    return True


def forward(model, inputs, real=None):
    torch.manual_seed(2)
    output = model(**inputs)
    if isinstance(output, dict):  # onchip gives no attention weights
        output = {name: part for name, part in output.items() if "attentions" not in name}
    found = [part for part in torch.utils._pytree.tree_leaves(output) if isinstance(part, torch.Tensor)]
    found = [part for part in found if part.is_floating_point() and part.numel()]
    if real is None:
        return found
    # A padding token that sees no key has no right result, nor has what is pooled from one.
    tokens = [part[real] for part in found if part.shape[:2] == (BATCH, LENGTH)]
    sequences = [part for part in found if part.ndim == 3 and part.shape[:2] == (BATCH, LENGTH - 5)]
    return tokens + sequences or found


def generate(model, inputs):
    torch.manual_seed(2)
    output = model.generate(
        **inputs,
        **{"decoder_start_token_id": 5} if model.config.is_encoder_decoder else {},
        max_new_tokens=3,
        do_sample=False,
        prefix_allowed_tokens_fn=lambda _, tokens: [7],  # so that a near tie cannot part the runs
        output_logits=True,
        return_dict_in_generate=True,
    )
    return list(output.logits)


def error_of(found, expected):
    if [part.shape for part in found] != [part.shape for part in expected]:
        return torch.inf
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        usual = theirs.abs() < 1e30  # some heads rule tokens out with the lowest number
        errors.append((ours - theirs)[usual].norm() / theirs[usual].norm().clamp_min(1e-20))
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def documented_differences(model):
    """Makes eager attention keep packed texts apart, give 0 for no key, and be causal where "sdpa" would."""

    def get_interface(self, name, eager):
        def attention(module, query, key, value, attention_mask=None, *args, **kwargs):
            positions, lowest = kwargs.get("position_ids"), torch.finfo(query.dtype).min
            if attention_mask is None and model._supports_sdpa and getattr(module, "is_causal", False):
                attention_mask = torch.full((1, 1, query.shape[2], key.shape[2]), lowest)
                attention_mask = attention_mask.triu(1 + key.shape[2] - query.shape[2])
            if positions is not None and positions.shape == (len(query), query.shape[2]) == (len(key), key.shape[2]):
                text = (positions == 0).cumsum(1)
                attention_mask = torch.zeros(()) if attention_mask is None else attention_mask
                attention_mask = torch.where(text[:, None, :, None] == text[:, None, None, :], attention_mask, lowest)
            out, weights = eager(module, query, key, value, attention_mask, *args, **kwargs)
            if attention_mask is not None:
                out = out * (attention_mask > lowest).any(-1, keepdim=True).transpose(1, 2)
            return out, weights

        return attention

    return mock.patch.object(AttentionInterface, "get_interface", get_interface)


def eager_model(model_type):
    """Gives the first small model that runs, with its inputs."""
    kind, reasons = class_of(model_type), []
    for recipe in RECIPES:
        try:
            config = small_config(model_type, recipe)
            if (count := count_parameters(kind, config)) > MOST_PARAMETERS:
                raise MemoryError(f"{count:,} parameters")
            model = build(kind, config, "eager")
            batches = list(possible_inputs(model))
        except Exception as error:
            reasons.append(summary(error))
            continue
        if not batches:
            raise LookupError("it takes inputs of its own")
        for inputs in batches:
            try:
                found = forward(model, inputs)
                if found and not any(part.isnan().any() for part in found):
                    return config, model, inputs
                reasons.append("no output, or NaN")
            except Exception as error:
                reasons.append(summary(error))
    raise LookupError(reasons[0])


def summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]


def verdict_on(error, case):
    is_clear = "onchip" in str(error) and re.search(r"attn_implementation=|pad the batch", str(error))
    # Any other error of onchip.attention would mean that it was called wrongly.
    is_meant = "onchip cannot run" not in str(error) or "must be from 1 to 576" in str(error)
    return REFUSED if is_clear and is_meant else WRONG, f"{case}: {summary(error)}"


@torch.no_grad()
def compare(model_type, on_built=lambda: None):
    """Gives a verdict, and a detail."""
    try:
        with torch.device("meta"):
            unfilled(class_of(model_type), small_config(model_type), "onchip")
    except Exception as error:
        if "onchip" in str(error):
            return verdict_on(error, "building")
    try:
        config, eager, inputs = eager_model(model_type)
    except Exception as error:
        return UNBUILT, summary(error)
    on_built()
    try:
        ours = build(type(eager), config, "onchip")
    except Exception as error:
        return verdict_on(error, "building")

    errors, refusal = {}, None
    for name, run in cases(eager, inputs):
        try:
            expected = run(eager)
        except Exception:
            continue  # the model has no such case
        try:
            found = run(ours)
        except Exception as error:
            refusal = verdict_on(error, name)
            if refusal[0] == WRONG:
                return refusal
            continue
        if (error := error_of(found, expected)) > TOLERANCE:
            with documented_differences(eager):
                name, error = f"{name}*", error_of(found, run(eager))
        errors[name] = error
    detail = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    if any(error > TOLERANCE for error in errors.values()):
        return WRONG, detail
    return refusal or (sensitivity(ours, inputs), detail)


def sensitivity(model, inputs):
    """A match counts only if the comparison fails when onchip is given the values of the wrong keys."""
    attention = onchip.attention
    with mock.patch(
        "onchip.attention", side_effect=lambda q, k, v, **rest: attention(q, k, v.flip(-3), **rest)
    ) as spoilt:
        found = forward(model, inputs)
    if not spoilt.called:
        return UNUSED
    return MATCHED if error_of(found, forward(model, inputs)) > 10 * TOLERANCE else BLIND


def compare_within_limits(model_type):
    def work():
        with open("/proc/self/statm") as file:
            taken = int(file.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (taken + BYTES, taken + BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
        sender.send(compare(model_type, lambda: sender.send((WRONG, "it died after eager attention had run"))))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(10 * SECONDS)
    process.kill()
    result = UNBUILT, "over the limit of time or memory"
    while receiver.poll():
        result = receiver.recv()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="model types; all by default")
    types = parser.parse_args().types or model_types()
    if unknown := sorted(set(types) - set(model_types())):
        parser.error(f"transformers {transformers.__version__} has no model type {', '.join(unknown)}")
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    register()
    compare("llama")  # loads what every type needs, once
    gc.freeze()  # or each fork would copy the whole heap as it collects
    counts = collections.Counter()
    for model_type in types:
        verdict, detail = compare_within_limits(model_type)
        counts[verdict] += 1
        print(f"{model_type:36} {verdict:24} {detail}", flush=True)
    print(f"\ntransformers {transformers.__version__}, PyTorch {torch.__version__}: {len(types)} model types")
    for verdict in (MATCHED, REFUSED, UNUSED, BLIND, UNBUILT, WRONG):
        print(f"{counts[verdict]:5} {verdict}")
    return int(counts[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
