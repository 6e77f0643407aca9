"""A command to be killed. Apart from the tests, so that its process imports little."""

import sys

from tests.support.flags import overriding
from valuetree.cli import main


def run(arguments):
    sys.exit(main(overriding(arguments)))
