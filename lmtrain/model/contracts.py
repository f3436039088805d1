"""Checks that a user's input, encoder or head keeps the rules on which an exact perplexity rests.

Each check runs on a second, unsharded copy of the component, so it can't change the run. The copy's weights get noise,
since a layer that starts at zero would hide its faults. Results are compared up to rounding, in float32 or, if the
component itself computes in 16 bits, in those.
"""

import random
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from lmtrain.config.schema import COMPONENTS, Architecture
from lmtrain.encoders.base import Encoder, State
from lmtrain.heads.base import Head
from lmtrain.inputs.base import Input
from lmtrain.model.language_model import LanguageModel, build_model, tied
from lmtrain.runtime.arithmetic import autocast, true_float32
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.sparse.table import Table
from lmtrain.stats.corpus import Corpus

_ROWS = 2
_LENGTH = 48
_LONGEST_WINDOW = 128  # up to which the text is made long enough for the window to slide
_HEAD_TOKENS = 16
_MOST_WEIGHTS = 1 << 30  # of a copy
_WEIGHT_NOISES = (0.5, 0.05, 0.0)  # the next is tried if the results aren't finite
_FLOAT32_TOLERANCE = 1e-3
_16_BIT_TOLERANCE = 5e-2
_INPUT_ROUNDING = 1e-5  # a generous bound on the relative error of a float32 layer


class _BrokenRule(Exception):
    def __init__(self, rule: str, evidence: str) -> None:
        super().__init__(f"breaks the rule that {rule}: {evidence}")


class _Precision(TorchFunctionMode):
    """Finds the tolerance that suits the narrowest floats that are computed under it."""

    tolerance = _FLOAT32_TOLERANCE

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.dtype in (torch.bfloat16, torch.float16):
            self.tolerance = _16_BIT_TOLERANCE
        return result


def user_components(architecture: Architecture) -> list[str]:
    """The sections whose components aren't built in. The built-in ones are checked by the tests."""
    return [key for key, registry in COMPONENTS.items() if not registry.is_built_in(getattr(architecture, key).name)]


def check_components(
    model: LanguageModel, architecture: Architecture, corpus: Corpus, device: torch.device, sections: Collection[str]
) -> None:
    """Refuses a component that breaks a rule. Only sizes are read from `model`, which may be sharded or on `meta`."""
    for section in sections:
        label = f"the {section} {getattr(architecture, section).name}"
        if _weight_count(getattr(model, "embedding" if section == "input" else section)) > _MOST_WEIGHTS:
            say(f"warning: {label} is too large to check. Try it once at a smaller size")
            continue
        try:
            with _isolated(device):
                _check_copy(section, model, architecture, replace(corpus, report=lambda message: None), device)
        except _BrokenRule as error:
            raise InputError(f"{label} {error}. See 'Checks before training' in docs/python.md") from error
        except Exception as error:  # a right component may need what this process lacks, such as a GPU
            say(f"warning: {label} could not be checked on {device}: {type(error).__name__}: {error}")


def _weight_count(part: nn.Module) -> int:
    """On all ranks together."""
    shards = {
        param: each.place.world for each in part.modules() if isinstance(each, Table) for param in each.parameters()
    }
    return sum(param.numel() * shards.get(param, 1) for param in part.parameters())


@contextmanager
def _isolated(device: torch.device) -> Iterator[None]:
    """Evaluation's arithmetic, which leaves the global generators and the compiler's record of shapes as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with _seeded(device), autocast(device, None), true_float32(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(0)
        yield


def _check_copy(
    section: str, model: LanguageModel, architecture: Architecture, corpus: Corpus, device: torch.device
) -> None:
    for noise in _WEIGHT_NOISES:
        part = _new_copy(section, model, architecture, corpus).to(device)
        try:
            with torch.no_grad():
                _add_noise(part, noise)
                if section == "encoder":
                    _check_encoder(part.eval(), architecture.seq_len, device)
                elif section == "input":
                    _check_input(part.eval(), device)
                else:
                    _check_head(part.eval(), corpus, device)
            return
        except FloatingPointError:
            if not noise:
                raise


def _new_copy(section: str, model: LanguageModel, architecture: Architecture, corpus: Corpus) -> Any:
    name, options = getattr(architecture, section)
    component = COMPONENTS[section].component(name)
    if section == "encoder":
        return (
            build_model(architecture, corpus).encoder if component.builder else component(options, architecture.seq_len)
        )
    if section == "input":
        return component(model.encoder.dim, corpus, options if model.is_causal else component.without_history(options))
    head = component(model.encoder.dim, corpus, options)
    if architecture.tie:
        tied(_new_copy("input", model, architecture, corpus), head)
    return head


def _add_noise(part: nn.Module, scale: float) -> None:
    """w + scale · N(0, 1) / √fan_in, in new storage, since a weight may share its memory with the corpus."""
    for param in part.parameters():
        if param.requires_grad:
            fan_in = max(1, param.shape[1:].numel())
            param.data = torch.randn_like(param).mul_(scale / fan_in**0.5).add_(param)


def _check_encoder(encoder: Encoder, seq_len: int, device: torch.device) -> None:
    ahead = encoder.lookahead_tokens
    window = encoder.window or 0
    length = _LENGTH + (window if window <= _LONGEST_WINDOW else 0)
    x, other = torch.randn(2, _ROWS, length + ahead, encoder.dim, device=device)

    def encode(x: Tensor, state: State) -> tuple[Tensor, State]:
        return encoder(x.clone(), state)

    rule = f"an encoder is causal, beyond its lookahead_tokens={ahead}" if ahead else "an encoder is causal"
    whole, tolerance = _check_causal(encode, x, other, ahead, rule, encoder.dim)
    advice = "Its state must hold all that it needs of earlier inputs"
    _check_pieces(encode, x, ahead, whole, tolerance, "an encoder", advice)

    buffers = {name: buffer.clone() for name, buffer in encoder.named_buffers()}

    def encode_in_training(x: Tensor, state: State) -> tuple[Tensor, State]:
        for name, buffer in buffers.items():  # running statistics would carry one call's inputs into the next
            owner, _, attribute = name.rpartition(".")
            setattr(encoder.get_submodule(owner), attribute, buffer.clone())
        return encode(x, state)

    encoder.train()
    for module in encoder.modules():
        if isinstance(module, _BatchNorm):  # a batch's statistics include later positions, but only in training
            module.eval()
    stop = min(length, seq_len) + ahead
    _check_causal(encode_in_training, x[:, :stop], other[:, :stop], ahead, f"{rule}, in training too", encoder.dim)


def _check_input(input_: Input, device: torch.device) -> None:
    ids = torch.randint(input_.vocab_size, (_ROWS, _LENGTH + input_.history), device=device)
    other = (ids + torch.randint_like(ids, 1, input_.vocab_size)) % input_.vocab_size

    def embed(ids: Tensor, before: State) -> tuple[Tensor, State]:
        recent = (torch.cat([*before, ids], 1)[:, -input_.history :],) if input_.history else ()
        return input_(ids.clone(), *before), recent

    whole, tolerance = _check_causal(embed, ids, other, 0, "an input is causal", input_.dim)
    advice = f"It may read only history={input_.history} earlier ids, which are the second argument of forward"
    _check_pieces(embed, ids, 0, whole, tolerance, "an input", advice)


_Reader = Callable[[Tensor, State], tuple[Tensor, State]]


def _check_causal(read: _Reader, x: Tensor, other: Tensor, ahead: int, rule: str, dim: int) -> tuple[Tensor, float]:
    """Replaces the end of `x` by that of `other`. Returns the result for `x`, and how far rounding may move it."""

    def result(x: Tensor) -> Tensor:
        with _seeded(x.device):  # so that dropout draws the same masks
            return _finite(read(x, ())[0])

    with _Precision() as precision:
        whole = result(x)
    length = x.shape[1] - ahead
    if whole.shape != (len(x), length, dim):
        evidence = f"it gave {list(whole.shape)} where {[len(x), length, dim]} was due"
        raise _BrokenRule("each position gets one vector", evidence)
    tolerance = precision.tolerance * float(whole.abs().max())
    if x.is_floating_point():  # a deep network amplifies rounding
        tolerance += 10 * _distance(result(x + _INPUT_ROUNDING * other), whole)
    for kept in sorted({1, length // 2 | 1, length - 1} - {0, length}):
        changed = torch.cat([x[:, : kept + ahead], other[:, kept + ahead :]], 1)
        if (distance := _distance(result(changed)[:, :kept], whole[:, :kept])) > tolerance:
            evidence = f"changing the inputs from position {kept + ahead} on moved the outputs before position {kept}"
            raise _BrokenRule(rule, f"{evidence} by {distance:.2g}")
    return whole, tolerance


def _check_pieces(
    read: _Reader, x: Tensor, ahead: int, whole: Tensor, tolerance: float, kind: str, advice: str
) -> None:
    rule = f"{kind} gives the same result in pieces"
    length = whole.shape[1]
    state: State = ()
    for start, stop in pairwise([0, 1, 8, 9, 11, length - 5, length]):
        try:
            piece, state = read(x[:, start : stop + ahead], state)
            distance = _distance(piece, whole[:, start:stop])
        except Exception as error:
            raise _BrokenRule(
                rule, f"positions {start} to {stop - 1} raised {type(error).__name__}: {error}"
            ) from error
        if not distance <= tolerance:
            evidence = f"positions {start} to {stop - 1} differ by {distance:.2g} from those of the whole text"
            raise _BrokenRule(rule, f"{evidence}. {advice}, and only training may be random")


def _check_head(head: Head, corpus: Corpus, device: torch.device) -> None:
    hidden = torch.randn(_HEAD_TOKENS, head.dim, device=device)
    context = torch.randint(head.vocab_size, (_HEAD_TOKENS, max(1, head.context_size)), device=device)
    ranks = np.geomspace(1, head.vocab_size, _HEAD_TOKENS).round().astype(np.int64) - 1  # frequent and rare words
    target = torch.from_numpy(corpus.by_frequency[ranks]).to(device)
    with _Precision() as precision:
        log_probs = head.log_probs(hidden.clone(), context=context).float()
        log_prob = head.log_prob(hidden.clone(), target, context=context)
    log_sums = _finite(log_probs.logsumexp(1))
    worst = log_sums[log_sums.abs().argmax()]
    if worst.abs() > precision.tolerance:
        evidence = f"the probabilities of compute_log_probs sum to {float(worst.double().exp()):.4g}"
        raise _BrokenRule("a head sums to 1", evidence)
    floor = torch.finfo(torch.float32).min  # a word may have no probability
    expected = log_probs.gather(1, target[:, None])[:, 0].clamp(min=floor)
    differences = (log_prob.float().clamp(min=floor) - expected).abs()
    if not (differences <= precision.tolerance * (1 + expected.abs() / 10)).all():
        evidence = f"they differ by {float(differences.max()):.2g} nats. Only compute_loss may be an estimate"
        raise _BrokenRule("a head's log_prob agrees with its log_probs", evidence)


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise FloatingPointError("its results aren't finite")
    return values


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a.float() - b.float()).abs().max())
