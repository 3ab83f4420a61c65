"""`nbkit report`."""

import argparse

from nbkit.cli._terminal import Commands, add_model_options, add_output_option, open_session, read_inputs


def add_to(commands: Commands) -> None:
    summary = "write an HTML report on a model: its signature, where its time goes, and more"
    parser = commands.add_parser("report", help=summary, description=summary)
    add_model_options(parser)
    add_output_option(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from nbkit.cli._document import Report

    report = Report(arguments.output)
    with open_session(arguments) as session:
        model = session.load_model(arguments.model)
        report.add_model(model, session, read_inputs(arguments, model))
    return report.write(model.name)
