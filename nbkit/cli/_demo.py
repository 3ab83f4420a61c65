"""`nbkit demo`."""

import argparse

from nbkit.cli._terminal import Commands, add_output_option


def add_to(commands: Commands) -> None:
    summary = "show nbkit on the built-in model, with no download, and write an HTML report"
    parser = commands.add_parser("demo", help=summary, description=summary)
    add_output_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    import nbkit
    from nbkit.cli._document import Report

    report = Report(arguments.output)
    with nbkit.Session() as session:
        model = session.load_model(nbkit.zoo.example())
        report.add_model(model, session, model.example_inputs(dims={"batch_size": 4, "sequence_length": 64}))
    return report.write("The built-in model")
