"""`lmtrain rescore`."""

import argparse
from pathlib import Path

from lmtrain.cli.arguments import Commands, add_encoding, add_unknown_policy, finite, natural, positive
from lmtrain.config.data import typed
from lmtrain.errors import InputError

_FLAGS = {"network": "--network-weight", "ngram": "--ngram-weight", "words": "--word-penalty"}
_FOR_LISTS = ("acoustic", "ngram_costs", "unnormalised")
_FOR_LATTICES = ("words", "non_word", "history", "beam", "hypotheses", "lattice_out", "nbest_out", "nbest_size")


def add_parser(commands: Commands) -> None:
    summary = "print each utterance's best hypothesis from n-best lists or lattices"
    details = "The best has the least acoustic cost + weights × (-ln P) + penalty × words."
    parser = commands.add_parser("rescore", help=summary, description=f"{summary}. {details}")
    parser.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, an export or an n-gram file")
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="lines of 'UTTERANCE-N words', or lattices")
    parser.add_argument("--acoustic", type=Path, metavar="FILE", help="lines of 'UTTERANCE-N cost'; lower is better")
    ngram = parser.add_mutually_exclusive_group()
    ngram.add_argument("--ngram", metavar="ARPA", help="an n-gram model that scores the hypotheses too")
    ngram.add_argument("--ngram-costs", type=Path, metavar="FILE", help="or the first pass's, as 'UTTERANCE-N cost'")
    parser.add_argument("--references", type=Path, metavar="FILE", help="lines of 'UTTERANCE words': report errors")
    for name, flag in _FLAGS.items():
        default = 0 if name == "words" else 1
        parser.add_argument(flag, dest=f"{name}_weight", type=finite, metavar="X", help=f"else tuned, else {default}")
    add_encoding(parser, "of the hypotheses, costs and references (default: utf-8)")
    add_unknown_policy(parser)
    parser.add_argument("--unnormalised", action="store_true", help="an nce model's raw scores: fast, and inexact")
    lattices = parser.add_argument_group(
        "lattices", "Without --ngram, --ngram-weight weighs their own language scores."
    )
    lattices.add_argument("--lattice", choices=("kaldi", "slf"), help="the files' format")
    lattices.add_argument("--words", type=Path, metavar="FILE", help="Kaldi's words.txt (default: the one beside FILE)")
    lattices.add_argument("--non-word", type=typed, action="append", metavar="LABEL", help="not scored; may repeat")
    lattices.add_argument(
        "--history", type=natural, metavar="N", help="words that must agree to recombine (default: 4)"
    )
    lattices.add_argument("--beam", type=_beam, metavar="NATS", help="of the language model, or inf (default: 8)")
    lattices.add_argument("--hypotheses", type=positive, metavar="N", help="most at a node (default: 16)")
    lattices.add_argument("--lattice-out", type=Path, metavar="PATH", help="a Kaldi archive, or a new folder for SLF")
    lattices.add_argument("--nbest-out", type=Path, metavar="DIR", help="a new folder for n-best lists and their costs")
    lattices.add_argument("--nbest-size", type=positive, metavar="N", help="most in each list (default: 100)")
    parser.set_defaults(run=run)


def _beam(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"expected a number that isn't negative, not '{text}'")
    return float(text)


def run(args: argparse.Namespace) -> None:
    for name in _FOR_LISTS if args.lattice else _FOR_LATTICES:
        if getattr(args, name) is not None and getattr(args, name) is not False:
            raise InputError(
                f"--{name.replace('_', '-')} {'is not for lattices' if args.lattice else 'needs --lattice'}"
            )
    if args.lattice:
        from lmtrain.cli import rescore_lattices

        rescore_lattices.run(args, _FLAGS)
    elif args.files[1:]:
        raise InputError("n-best lists come in one file. For lattices, add --lattice kaldi or --lattice slf")
    else:
        _rescore_lists(args)


def _rescore_lists(args: argparse.Namespace) -> None:
    from lmtrain.console import say
    from lmtrain.data.splitting import ASCII_FIELD
    from lmtrain.decoding.nbest import NBest, tune
    from lmtrain.ngram.files import read_ngram
    from lmtrain.scoring.lines import UnknownPolicy
    from lmtrain.scoring.scorers import Network, Ngram, open_scorer

    policy, nbest = UnknownPolicy(args.oov, args.oov_penalty), NBest.read(args.files[0], args.encoding or "utf-8")
    base = nbest.stored_costs(args.acoustic) if args.acoustic else 0 * nbest.lengths()
    costs = {"ngram": nbest.stored_costs(args.ngram_costs)} if args.ngram_costs else {}
    errors = nbest.word_errors(args.references) if args.references else None
    network = open_scorer(args.model)
    if args.unnormalised:
        if not isinstance(network, Network):
            raise InputError("--unnormalised is for an nce model, not for an n-gram model")
        network.use_raw_scores()
    if args.ngram:
        costs["ngram"] = nbest.model_costs(Ngram(read_ngram(args.ngram, say)), policy)
    costs = {"network": nbest.model_costs(network, policy), **costs, "words": nbest.lengths()}

    given = {name: weight for name in costs if (weight := getattr(args, f"{name}_weight")) is not None}
    is_tuned = errors is not None and len(given) < len(costs)
    weights = {name: given.get(name, float(name != "words")) for name in costs}
    if errors is not None and is_tuned:
        weights = tune(nbest, base, costs, given, errors.of_hypotheses)
    chosen = nbest.cheapest(base + sum(weights[name] * cost for name, cost in costs.items()))
    for utterance, index in zip(nbest.utterances, chosen, strict=True):
        print(utterance, *ASCII_FIELD.findall(nbest.texts[index]))

    flags = " ".join(f"{_FLAGS[name]}={weight:.6g}" for name, weight in weights.items())
    say(f"weights{' tuned on these references' * is_tuned}: {flags}")
    if errors is not None:
        choices = {"before": nbest.start[:-1], "after": chosen, "oracle": nbest.cheapest(errors.of_hypotheses)}
        rates = ", ".join(f"{name} {errors.rate(each):.2%}" for name, each in choices.items())
        say(f"word error rate on {errors.words:,} words: {rates}")
