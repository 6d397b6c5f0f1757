"""`--tool accelerator`, with a stand-in for another vendor's device."""

import pytest

from tests.support.stepping import WITH_RULES, train, write_stepping_job

VENDOR = """
import os

class Vendor(Base):
    supports_nvtx_domain = bool(os.environ.get("DOMAINS"))

    if supports_nvtx_domain:
        def range_push(self, msg, domain=None, category=None): print("push", msg, domain, category)
        def range_pop(self, domain=None): print("pop", domain)
    else:
        def range_push(self, msg): print("push", msg)
        def range_pop(self): print("pop")
"""
REAL_INTERFACE = f"""
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator as Base
{VENDOR}
set_accelerator(Vendor())
"""
BARE_INTERFACE = f"Base = object\n{VENDOR}\nget_accelerator = Vendor"


def calls(done):
    return [line for line in done.stdout.splitlines() if line.startswith(("push", "pop"))]


@pytest.mark.framework("deepspeed")
def test_ranges_go_through_deepspeed_with_domain_and_category_inside_the_window(job):
    write_stepping_job(job).write("vendor.py", REAL_INTERFACE)
    options = (*WITH_RULES, "--tool", "accelerator", "--steps", "2", "--strict")
    done = job.run(*options, *train(3, 0, "0=import vendor"), env={"DOMAINS": "1"})
    pushed = ["push step 2 autonvtx None", "push work app forward"]
    assert calls(done) == [*pushed, "pop app", "pop autonvtx"]


def test_without_domains_messages_are_bare_and_one_stack_stays_in_order(job):
    job.write("deepspeed/accelerator.py", BARE_INTERFACE)
    job.write(
        "rules.yaml", "rules: [__main__:outer]\nstep: {target: '__main__:steps', kind: context}"
    )
    job.write(
        "train.py",
        """
        import contextlib, deepspeed.accelerator
        @contextlib.contextmanager
        def steps(): yield
        def outer(step): step.__exit__(None, None, None)
        step = steps()
        step.__enter__()
        outer(step)
        """,
    )
    job.write("deepspeed/__init__.py", "")
    done = job.run(*WITH_RULES, "--tool", "accelerator", "python", "train.py")
    assert calls(done) == ["push step 1", "push outer", "pop", "pop", "push outer", "pop"]


def test_a_job_without_deepspeed_runs_and_is_told(job):
    options = (*WITH_RULES, "--tool", "accelerator", "--strict", *train(2))
    done = write_stepping_job(job).run(*options, status=3)
    assert done.stdout == "done\n"
    assert "the job had not imported deepspeed" in done.stderr
