"""What forked processes run. It is apart from the tests, so that they import little."""

import json
import os
import sys

from tests.support import decoding
from tests.support.flags import overriding
from valuetree.cli import main


def run(arguments):
    sys.exit(main(overriding(arguments)))


def with_its_log_closed(arguments):
    reading, writing = os.pipe()
    os.dup2(writing, 2)
    os.close(reading)
    run(arguments)


def probe(folder):
    (folder / "probe.json").write_text(json.dumps(decoding.probe(folder)))
