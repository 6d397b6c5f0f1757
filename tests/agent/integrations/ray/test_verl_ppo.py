"""verl's own PPO trainers, started as their users start them."""

import pytest

from tests.agent.integrations.ray.clusters import JOBS, run_locally
from tests.support.jobs import PYTHON, Job, names_in, steps_in
from tests.support.needs import LOOPBACK, need_modules

pytestmark = [pytest.mark.framework("ray", "verl"), pytest.mark.slow, pytest.mark.timeout(900)]

ENVIRONMENT = {
    "PYTHONPATH": JOBS,
    "VERL_USE_EXTERNAL_MODULES": "verl_on_cpu",
    "TORCHDYNAMO_DISABLE": 1,
    "RAY_enable_worker_prestart": 0,
    "RAY_prestart_worker_first_driver": 0,
}
OVERRIDES = """
    algorithm.adv_estimator=grpo
    ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.num_gpus=1
    +ray_kwargs.ray_init.address=local +ray_kwargs.ray_init.include_dashboard=False
    +ray_kwargs.ray_init._node_ip_address=127.0.0.1
    +ray_kwargs.ray_init.object_store_memory=200000000
    data.train_files={assets}/data.parquet data.val_files={assets}/data.parquet
    data.train_batch_size=2 data.max_prompt_length=16 data.max_response_length=8
    data.dataloader_num_workers=0
    actor_rollout_ref.model.path={assets}/model actor_rollout_ref.model.use_remove_padding=False
    +actor_rollout_ref.model.override_config.attn_implementation=eager
    actor_rollout_ref.model.enable_gradient_checkpointing=False
    actor_rollout_ref.actor.strategy=fsdp2 actor_rollout_ref.actor.use_torch_compile=False
    actor_rollout_ref.actor.ppo_mini_batch_size=1
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2
    actor_rollout_ref.rollout.name=random actor_rollout_ref.rollout.n=2
    actor_rollout_ref.rollout.tensor_model_parallel_size=1
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2
    actor_rollout_ref.rollout.agent.num_workers=1
    reward.num_workers=1 reward.custom_reward_function.path={assets}/reward.py
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.device=cpu trainer.n_gpus_per_node=1 trainer.nnodes=1 trainer.logger=[console]
    trainer.val_before_train=False trainer.total_training_steps=3 trainer.save_freq=2
"""


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    need_modules("ray", "verl")
    job = Job(tmp_path_factory.mktemp("assets"))
    job.execute(LOOPBACK, PYTHON, JOBS / "verl_assets.py")
    return job.folder


@pytest.fixture(scope="module", params=["default", "legacy"])
def run(request, assets, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp(request.param))
    overrides = OVERRIDES.format(assets=assets).split()
    overrides.append(f"trainer.use_v1={request.param == 'default'}")
    command = [PYTHON, "-m", "verl.trainer.main_ppo", *overrides]
    yield run_locally(job, "--steps", "2", "--strict", command=command, env=ENVIRONMENT)
    job.close()


def categories(ranges):
    return {r.name: r.category for r in ranges}


def test_every_process_has_step_2_and_nothing_else(run):
    assert steps_in(run.of("controller")) == [2]
    assert steps_in(run.of("actor_rollout", 0)) == [2]
    assert {r.step for r in run.ranges} == {2}
    assert "steps 1-3 counted by verl's global_steps" in run.account


def test_the_controllers_step_holds_rollout_weight_sync_and_checkpoint(run):
    ranges = run.of("controller")
    (step,) = (r for r in ranges if r.name == "step")
    stages = [r for r in ranges if r.domain == "verl" and step.contains(r)]
    expected = {
        "gen": "rollout",
        "old_log_prob": None,
        "update_actor": None,
        "save_checkpoint": "checkpoint",
        "update_weights": "weight_sync",
        "actor_rollout_compute_log_prob": None,
        "actor_rollout_update_actor": None,
    }
    assert expected.items() <= categories(stages).items()
    assert {names_in(stages)[name] for name in expected} == {1}


def test_the_worker_shows_its_methods_and_its_engine(run):
    ranges = run.of("actor_rollout", 0)
    expected = {
        "ActorRolloutRefWorker.compute_log_prob": None,
        "ActorRolloutRefWorker.update_actor": None,
        "ActorRolloutRefWorker.update_weights": "weight_sync",
        "TrainingWorker.train_batch": None,
        "FSDPEngine.forward_backward_batch": None,
        "FSDPEngineWithLMHead.forward_step": "forward",
        "backward": "backward",
        "FSDPEngine.optimizer_step": "optimizer",
        "FSDPEngine.save_checkpoint": "checkpoint",
    }
    assert expected.items() <= categories(ranges).items()


def test_the_workers_two_optimizer_steps_are_in_one_step(run):
    assert names_in(run.of("actor_rollout", 0))["optimizer.step"] == 2


def test_the_step_reaches_the_server_through_the_workers_in_between(run):
    assert names_in(run.of("RandomServer"))["RandomServer.generate"] == 4
