"""The little about frameworks that rule packs cannot say."""

# A module's name, and the function that is called with the agent and that module once it is there.
ADAPTERS = {
    "torch._dynamo.trace_rules": f"{__name__}.pytorch:keep_out_of_dynamo",
    "torch.distributed.distributed_c10d": f"{__name__}.pytorch:ask_process_group_for_rank",
    "torch.nn.modules.module": f"{__name__}.pytorch:name_modules",
    "torch.optim.optimizer": f"{__name__}.pytorch:reach_existing_optimizers",
}
