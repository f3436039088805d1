"""Saved models, alone or mixed, and the texts on which they are evaluated.

What only networks or whole texts need is imported where it is used, so that an n-gram model starts quickly.
"""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lmtrain.config.data import DataConfig
from lmtrain.data.cache.token_files import Text
from lmtrain.data.files.formats import named_format
from lmtrain.data.seen.share import Seen
from lmtrain.inference.evaluation import Evaluation, Tally
from lmtrain.inference.mixture import Mixture, ReorderedScorer
from lmtrain.inference.ngram import MatchedNgramScorer, Ngram
from lmtrain.inference.scorer import Scorer
from lmtrain.runtime.console import say
from lmtrain.runtime.errors import InputError
from lmtrain.stats.ngram.files import is_ngram_file, read_ngram

if TYPE_CHECKING:
    import torch

    from lmtrain.inference.network import Network
    from lmtrain.storage.checkpoint import Checkpoint

_SPLIT_NAMES = {"valid": "validation", "test": "test"}


def split_text(checkpoint: "Checkpoint", split: str, data: DataConfig | None = None) -> Text:
    """One split of a run's text, as tokens. A split that was cut from the training text is cut as the run did."""
    from lmtrain.data.cache.prepared import encode_text, prepare
    from lmtrain.data.sources.locating import has_validation_files, split_source

    data = data or checkpoint.config.data
    vocabulary = checkpoint.vocabulary
    if not (data.train or data.dataset):
        raise InputError(f"{checkpoint.path} is an export, which names no text: give a file with --data")
    if split == "test" or (split == "valid" and has_validation_files(data, vocabulary)):
        return encode_text(split_source(checkpoint.run.origin.pinned(data), split, vocabulary), vocabulary, data.mode)
    config = checkpoint.config  # it knows what was held out
    run = checkpoint.run
    prepared = prepare(config.data, config.vocabulary_keys, vocabulary, run.origin.commit, run.learned[:-1])
    if prepared.fingerprint != run.text:
        raise InputError(
            f"the text of {checkpoint.path} has changed since it was trained, so what was held out is unknown. "
            "Restore it, or name a file with --data or --valid"
        )
    return getattr(prepared, split)


def open_scorer(location: str, device: "str | torch.device | None" = None) -> "Network | Ngram":
    if is_ngram_file(Path(location).expanduser()):
        return Ngram(read_ngram(location, say))
    from lmtrain.inference.network import Network
    from lmtrain.storage.folders import open_model

    return Network(open_model(location), device)


def _mixture_of(models: Sequence["Network | Ngram"], names: Sequence[str]) -> Mixture:
    """A mixture over the first network's vocabulary, or else the first n-gram model's."""
    words = next((model for model in models if not isinstance(model, Ngram)), models[0]).vocabulary
    members = [
        MatchedNgramScorer(model.model, words, name)
        if isinstance(model, Ngram)
        else ReorderedScorer(model, words, name)
        for model, name in zip(models, names, strict=True)
    ]
    return Mixture(members)


class Ensemble:
    """One or more models. The first network supplies the vocabulary, the splits and the way in which text is read."""

    def __init__(
        self,
        models: Sequence[str],
        ngrams: Sequence[str],
        reading: dict[str, str],
        device: "str | torch.device | None" = None,
    ) -> None:
        """`reading` overrides the `data` keys that say how files are read."""
        self.names = [*models, *ngrams]
        self.models = [open_scorer(name, device) for name in models]
        self.models += [Ngram(read_ngram(name, say)) for name in ngrams]
        self.networks = [model for model in self.models if not isinstance(model, Ngram)]
        data = self.networks[0].checkpoint.config.data if self.networks else DataConfig()
        self._data = replace(data, **reading)  # type: ignore[arg-type]
        self._format = reading.get("format")
        self._training_text: Text | None = None
        self.scorer: Scorer = _mixture_of(self.models, self.names) if self.models[1:] else self.models[0]

    def set_weights(
        self, weights: Sequence[float] | None, file: str | None, *, by_row: bool, named: str = "--weights"
    ) -> None:
        """Takes the mixture's weights, or fits them on `file` or the validation split."""
        if weights is not None and len(weights) != len(self.names):
            raise InputError(f"{named} has {len(weights)} numbers for {len(self.names)} model(s)")
        if weights is not None and not (min(weights) >= 0 and 0 < sum(weights) < np.inf):
            raise InputError(f"{named} must be finite, not negative, and not all zero")
        if not isinstance(self.scorer, Mixture):
            return
        if weights is not None:
            self.scorer.weights = np.array(weights) / sum(weights)
            origin = "as given"
        elif file or self._data.train or self._data.dataset:
            text = self.text(file, "valid")
            self.scorer.fit(text, by_row=by_row)
            origin = f"fitted on {file or 'the validation text'}"
            seen = self.scorer.seen(text)
            if seen and seen.least > self._data.max_seen:
                origin += ", which favours the model that was trained on it"
        else:
            origin = "equal, since no run names a validation text: see " + named
        shares = ", ".join(f"{name} {weight:.4f}" for name, weight in zip(self.names, self.scorer.weights, strict=True))
        say(f"weights ({origin}): {shares}")

    def text(self, file: str | None, split: str) -> Text:
        from lmtrain.data.cache.prepared import encode_text
        from lmtrain.data.sources.locating import files_to_score, find_files

        if file is not None:
            paths = find_files([file], "the text")
            data = self._data
            vocabulary = self.scorer.vocabulary
            source = files_to_score(paths, data, self.format_of(paths[0]), vocabulary)
            return encode_text(source, vocabulary, data.mode)
        if not self.networks:
            raise InputError("an n-gram model names no text: give a file with --data")
        text = split_text(self.networks[0].checkpoint, split, self._data)
        if split == "train":
            self._training_text = text
        else:
            self._require_unseen(text, split)
        return text

    def _require_unseen(self, text: Text, split: str) -> None:
        """Refuses a text on which one of the models was trained.

        `fit` has already checked the first run, so that one is refused only if it has seen most of the text. Any other
        model may have seen at most `data.max_seen` more than that run.
        """
        members = self.scorer.members if isinstance(self.scorer, Mixture) else [self.scorer]
        run = self.networks[0]
        margin = self._data.max_seen
        own = run.seen(text)
        for name, model, member in zip(self.names, self.models, members, strict=True):
            limit = max(0.5, margin) if model is run else margin + (own.share if own else 0)
            seen = member.seen(text)
            if seen is None or seen.least <= limit:
                continue
            config = shlex.quote(str(run.checkpoint.path.with_name("config.yaml")))
            advice = f" `lmtrain ngram --config {config} --out FILE` learns from only what the run trained on"
            raise InputError(
                f"{name} was trained on the {_SPLIT_NAMES[split]} text ({seen.share:.0%} of it), so a perplexity or a "
                "weight from it would be wrong. Name unseen text with --data, and give a mixture --valid or --weights."
                + (advice if isinstance(model, Ngram) else "")
            )

    def _seen(self, text: Text) -> Seen | None:
        return Seen(1.0, 1.0) if text is self._training_text else self.scorer.seen(text)

    def format_of(self, path: Path | None) -> str | None:
        """The run's own `data.format` applies only where the suffix doesn't say, as on standard input."""
        return self._format or (None if path and named_format(path) else self._data.format)

    @property
    def column(self) -> str:
        return self._data.column

    def set_segments(self, context: int | None, stride: int | None) -> None:
        """Sets the context and the stride of the segments in which networks score a continuous text."""
        from lmtrain.inference.evaluator import Segments

        if context is None and stride is None:
            return
        if not self.networks or any(each.checkpoint.config.data.mode != "continuous" for each in self.networks):
            raise InputError("--context and --stride are for networks of data.mode=continuous. Others score whole rows")
        for network in self.networks:
            own = Segments.of(network.model)
            network.segments = Segments(own.context if context is None else context, stride or own.stride)

    def evaluate(self, text: Text, batch_size: int, ranked: bool, last: bool = False) -> Evaluation:
        from lmtrain.inference.evaluator import evaluate

        if self.scorer in self.networks:
            model = self.networks[0].model
            segments = self.networks[0].segments
            options: dict[str, Any] = {"batch_size": batch_size, "ranked": ranked, "segments": segments, "last": last}
            return evaluate(model, text, self._data.scoring_mode, seen=self._seen, **options)
        if ranked or last:
            raise InputError(
                f"{'--ranks' if ranked else '--last'} is for a single network, not for n-gram models or mixtures"
            )
        for network in self.networks:
            network.batch_size = batch_size
        tally = Tally(text, self.scorer.vocabulary.counts)
        tally.add(np.arange(len(text)), self.scorer.log_probs(text, by_row=False), {})
        result = tally.result(True, all(network.model.head.calibrated for network in self.networks), self._seen)
        return replace(result, weights=self.scorer.weights.tolist() if isinstance(self.scorer, Mixture) else [])


def best_on_test(folder: Path) -> float | None:
    """The test perplexity of the checkpoint that is best on the validation text. None if the run has none yet."""
    from lmtrain.inference.evaluator import BATCH_SIZE
    from lmtrain.storage.checkpoint import checkpoints_in

    if not ((folder / "best.ckpt").exists() or checkpoints_in(folder)):
        return None
    ensemble = Ensemble([str(folder)], [], {})
    return ensemble.evaluate(ensemble.text(None, "test"), BATCH_SIZE, ranked=False).to_dict().get("ppl")
