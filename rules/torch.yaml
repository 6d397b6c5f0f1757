domain: torch
rules:
  - target: torch.utils.data.dataloader:_BaseDataLoaderIter.__next__
    name: data
    category: data
    outermost: true
  - target: torch.nn.modules.module:Module.__call__
    name: forward
    category: forward
    outermost: true
  - target: torch.autograd:backward
    name: backward
    category: backward
    outermost: true
  # Every optimizer class has its `step` decorated by this, custom ones too.
  - target: torch.optim.optimizer:Optimizer.profile_hook_step
    kind: factory
    name: optimizer.step
    category: optimizer
    outermost: true
  - target: torch.optim.optimizer:Optimizer.zero_grad
    name: zero_grad
    category: optimizer
  - target:
      - torch.nn.utils.clip_grad:clip_grad_norm_
      - torch.nn.utils.clip_grad:clip_grad_value_
      - torch.amp.grad_scaler:GradScaler.step
      - torch.amp.grad_scaler:GradScaler.unscale_
      - torch.amp.grad_scaler:GradScaler.update
    category: optimizer
  - target: torch.serialization:save
    name: torch.save
    category: checkpoint

step:
  source: the torch optimizer
  priority: 10
  marks:
    - target: torch.optim.optimizer:Optimizer.__init__
      on_return: arm
    - target: torch.optim.optimizer:Optimizer.profile_hook_step
      kind: factory
      outermost: true
      on_call: begin
      on_return: next
    # An update that the scaler skips is still a turn of the user's loop.
    - target: torch.amp.grad_scaler:GradScaler.step
      outermost: true
      on_call: begin
      on_return: next
