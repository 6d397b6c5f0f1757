domain: mine
rules:
  - target: __main__:named_task
    payload: step
  - target: __main__:Plain.named
    payload: step
step: __main__:train_step
