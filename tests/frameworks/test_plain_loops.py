"""Loaders, tokenizers, environments and saves in loops with no trainer."""

import json
from types import SimpleNamespace

import pytest

from tests.frameworks.launches import JOBS, unused_targets
from tests.support.jobs import Job, names_in, recorded_ranges, steps_in

LIBRARIES = ("accelerate", "datasets", "gymnasium", "peft", "safetensors", "torchdata")
pytestmark = [pytest.mark.framework("transformers", *LIBRARIES), pytest.mark.slow]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("loops"))
    result = job.python(JOBS / "plain_loops.py", env={"HF_HUB_OFFLINE": 1, "HF_HOME": job.folder})
    assert "internal error" not in result.stderr and "Exception ignored" not in result.stderr
    keys = json.loads((job.folder / "keys.json").read_text())
    return SimpleNamespace(folder=job.folder, keys=keys)


def ranges_of(ran, case, category):
    return [r for r in recorded_ranges(ran.folder / case) if r.category == category]


@pytest.mark.parametrize("loader", ["torch", "stateful"])
@pytest.mark.parametrize(
    ("kind", "stops"), [("alone", []), ("workers", [3, 4]), ("persistent", [])]
)
def test_a_loaders_whole_life_is_data(ran, loader, kind, stops):
    data = ranges_of(ran, f"{loader}-{kind}", "data")
    assert [r.step for r in data if r.name == "data.start"] == [None, 3]
    # One stop at the end of the first epoch, and one at the second's `break`.
    if loader == "stateful":  # It keeps its iterator, so the workers outlive a `break`.
        stops = stops[:1]
    assert [r.step for r in data if r.name == "data.stop"] == stops
    # The sampler's slow start, whichever of the loader's calls it falls in.
    assert sum(r.seconds for r in data if r.step == 3 and r.name != "data.stop") >= 0.05
    assert steps_in(recorded_ranges(ran.folder / f"{loader}-{kind}")) == [1, 2, 3, 4]


def test_accelerates_loader_stops_its_workers_at_a_break(ran):
    assert [r.step for r in ranges_of(ran, "accelerate", "data") if r.name == "data.stop"] == [2, 3]


def test_nothing_is_recorded_once_python_shuts_down(ran):
    assert names_in(recorded_ranges(ran.folder / "left-over")) == {"data.start": 1, "data": 1}


def test_wrappers_and_vectors_of_environments_give_one_range_a_call(ran):
    names = [r.name for r in ranges_of(ran, "gymnasium", "rollout")]
    assert names == ["env.reset", "env.step", "env.step"] * 2


def test_each_way_to_save_is_a_checkpoint(ran):
    saves = ranges_of(ran, "saving", "checkpoint")
    outermost = [r for r in saves if sum(other.contains(r) for other in saves) == 1]
    assert [(r.domain, r.name) for r in outermost] == [
        ("transformers", "PreTrainedModel.save_pretrained"),
        ("transformers", "PreTrainedTokenizerBase.save_pretrained"),
        ("peft", "PeftModel.save_pretrained"),
        *(("safetensors", name) for name in ("save_model", "save", "save", "save_file")),
    ]


def test_tokenizing_is_data_and_set_up_does_not_begin_the_first_step(ran):
    data = ranges_of(ran, "tokenizing", "data")
    in_steps = [(r.name, r.step) for r in data if r.step in (1, 2)]
    assert in_steps == [(name, step) for step in (1, 2) for name in ("data", *["tokenize"] * 2)]
    assert names_in(r for r in data if r.step is None) == {"tokenize": 10, "data.start": 1}


def test_the_cache_keys_of_datasets_do_not_change(ran):
    assert ran.keys["patched"] == ran.keys["plain"]
    assert len(set(ran.keys["plain"])) == 5


@pytest.mark.parametrize(
    ("pack", "case"),
    [
        ("gymnasium", "gymnasium"),
        ("peft", "saving"),
        ("safetensors", "saving"),
        ("torchdata", "stateful-workers"),
    ],
)
def test_every_target_is_called(ran, pack, case):
    job = Job(ran.folder)
    job.out = ran.folder / case
    assert unused_targets(pack, SimpleNamespace(job=job)) == set()
