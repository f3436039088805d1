"""`lmtrain prepare`."""

import argparse

from lmtrain.cli.arguments import Commands, add_config, read_config


def add_parser(commands: Commands) -> None:
    summary = "build the vocabulary, the token cache and the tree ahead of a job"
    parser = commands.add_parser("prepare", help=summary, description=summary)
    add_config(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    config = read_config(args)
    from lmtrain.config.components import ENCODERS
    from lmtrain.training import TextDataModule
    from lmtrain.training.plan import outline_model

    data = TextDataModule(config)
    _ = data.batches_per_epoch  # refuses a text that is shorter than one batch
    outline_model(config, data)
    ENCODERS.component(config.encoder.name).download(config.encoder_options)
    print(data.describe())
    print(f"cached in {data.prepared.folder}")
