domain: safetensors
rules:
  - target:
      - safetensors.torch:save
      - safetensors.torch:save_file
      - safetensors.torch:save_model
      - safetensors.numpy:save
      - safetensors.numpy:save_file
    category: checkpoint
