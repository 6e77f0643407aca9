"""One module for each decoding method. None imports torch, so that `--help` is quick."""
