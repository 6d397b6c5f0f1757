"""The little about frameworks that rule packs cannot say."""

# A module's name, and the function that is called with the agent and that module once it is there.
ADAPTERS = {
    "ray": f"{__name__}.ray.hooks:attach",
    "ray._version": f"{__name__}.ray.adapters:process_starts",
    "ray.util.collective.collective": f"{__name__}.ray.adapters:ask_collective_for_rank",
    "torch._dynamo": f"{__name__}.pytorch:keep_out_of_dynamo",
    "torch._dynamo.compiled_autograd": f"{__name__}.pytorch:keep_out_of_compiled_autograd",
    "torch.distributed.distributed_c10d": f"{__name__}.pytorch:ask_process_group_for_rank",
    "torch.nn.modules.module": f"{__name__}.pytorch:follow_modules",
    "torch.optim.optimizer": f"{__name__}.pytorch:reach_existing_optimizers",
    "verl.single_controller.ray.base": f"{__name__}.verl:name_group_calls",
    "verl.utils.profiler.profile": f"{__name__}.verl:give_way_to_profiler",
}
