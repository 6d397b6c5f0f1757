"""Runs one small program with and without autonvtx."""

from tests.support.jobs import PYTHON


def instrumented(job, rules, *command, flags=(), **options):
    """Runs `python COMMAND` under these YAML rules, and checks that the agent had no error."""
    job.write("app.yaml", rules)
    result = job.run("--rules", "app.yaml", *flags, "--", PYTHON, *command, **options)
    assert "internal error" not in result.stderr
    assert "cannot start" not in result.stderr
    return result


def both_ways(job, rules, *command, flags=(), **options):
    """Checks that the program prints the same either way. Returns the instrumented run."""
    plain = job.python(*command, **options)
    result = instrumented(job, rules, *command, flags=flags, **options)
    assert plain.stdout, "the program shows nothing to compare"
    assert result.stdout == plain.stdout
    return result
