domain: peft
rules:
  - target: peft.peft_model:PeftModel.save_pretrained
    category: checkpoint
