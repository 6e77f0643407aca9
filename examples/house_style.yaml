# A proxy that keeps a chat model from saying "I" and from apologising. See docs/tutorial.md.
system: You are a helpful assistant. Never say "I" and never apologise.
max_new_tokens: 64
reward: examples/house_style.py:rule + 0.3*examples/house_style.py:length + 0.3*coherence
goal_threshold: 1  # An answer meets the goal if the first part reaches this.

train:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  proxy_for: HuggingFaceTB/SmolLM2-135M-Instruct
  prompts: examples/messages-train.txt
  steps: 14
  critic_steps: 8
  critic_target: goal
  critic_strength: 1
  episodes_per_step: 32
  samples_per_prompt: 4
  calibration_episodes: 32
  kl_coef: 0.1
  learning_rate: 5e-4
  critic_learning_rate: 7e-4
  lr_schedule: linear
  # So short a fit gives a rough critic, which should have little say.
  decode_defaults: {strength: 1, confidence: 0.98, mix: [1, 0, 0]}

tune:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  proxy: runs/house-style
  prompts: examples/messages-tune.txt

compare:
  model: HuggingFaceTB/SmolLM2-360M-Instruct
  prompts: examples/messages-test.txt
  metrics: [goal_rate, length, coherence, degenerate]
  coherence_model: sentence-transformers/all-mpnet-base-v2
  baseline: system prompt alone
  methods:
    - {name: system prompt alone, method: sample, top_k: 50}
    - name: instruction
      method: sample
      system: You are a helpful assistant.
      proxy: 'prompt:Never say "I" and never apologise.'
    - {name: steered, method: guided, proxy: runs/house-style, dial: 0.625}  # From tune.
