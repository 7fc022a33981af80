"""Runs the unit tests named as arguments, and writes each one's verdict to verdicts.json."""

import json
import sys
import unittest

from test import support


class Verdicts(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.by_test = {}

    def note(self, test, verdict):
        # A test is only as good as its worst part.
        name = getattr(test, "test_case", test).id()
        if self.by_test.get(name, "pass") == "pass":
            self.by_test[name] = verdict

    def addSuccess(self, test):
        self.note(test, "pass")

    def addSkip(self, test, reason):
        self.note(test, f"skip: {reason}")

    def addError(self, test, err):
        self.note(test, f"fail: {err[1]!r}")

    addFailure = addError

    def addSubTest(self, test, subtest, err):
        if err:
            self.addError(test, err)


def each_test(suite):
    for test in suite:
        yield from each_test(test) if isinstance(test, unittest.TestSuite) else [test]


if __name__ == "__main__":
    support.use_resources = []  # no network, and nothing huge
    support.verbose = 0
    tests = each_test(unittest.defaultTestLoader.loadTestsFromNames(sys.argv[1:]))
    verdicts = Verdicts()
    # No network namespace holds vsock in.
    unittest.TestSuite(test for test in tests if "VSOCK" not in test.id()).run(verdicts)
    with open("verdicts.json", "w") as file:
        json.dump(verdicts.by_test, file)
