"""Command lines that are built from shared flags and a test's changes to them."""


def overriding(arguments):
    """The words as text, with only the last use of each flag. The command refuses a repeat."""
    groups = {None: []}
    flag = None
    for word in map(str, arguments):
        if word.startswith("--") and word[2:3].isalpha():
            flag = word.partition("=")[0].replace("_", "-")
            if flag != "--stop" or flag not in groups:
                groups[flag] = []
        groups[flag].append(word)
    return [word for group in groups.values() for word in group]
