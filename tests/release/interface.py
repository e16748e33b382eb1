"""Describes the flags and routes of whichever tbps is imported."""

import argparse


def flags():
    from tbps.cli import build_parser

    commands = next(action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {name: sorted(parser._option_string_actions) for name, parser in commands.choices.items()}


def routes():
    from tbps.search.server.app import create_app

    return {
        f"{verb.upper()} {path}": sorted(parameter["name"] for parameter in route.get("parameters", []))
        for path, verbs in create_app(None).openapi()["paths"].items()
        for verb, route in verbs.items()
    }
