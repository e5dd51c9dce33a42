# yaml-language-server: $schema=../docs/model-file.schema.json
model_repo: HuggingFaceTB/SmolLM2-360M-Instruct
model_name: innkeeper
quantization: q8

generation_params:
  temperature: 0.9
  best_of: 4
  max_input_tokens: 1024
  max_output_tokens: 64

formatter:
  memory_template: "<|im_start|>system\nYou are {bot_name}. {memory}<|im_end|>\n"
  prompt_template: ""
  user_template: "<|im_start|>user\n{message}<|im_end|>\n"
  bot_template: "<|im_start|>assistant\n{message}<|im_end|>\n"
  response_template: "<|im_start|>assistant\n"

# These two take effect on a cluster.
resources:
  cpus: 2
autoscaling:
  min_replicas: 0
  max_replicas: 4
  target_ongoing_requests: 4
