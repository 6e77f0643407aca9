# The demo's policy, trained further as a proxy that turns any GPT-2's text positive.
#   make proxy
#   valuetree decode --model openai-community/gpt2-large --proxy runs/proxy --method guided --prompt TEXT
train:
  start_from: runs/demo
  proxy_for: openai-community/gpt2
  proxy_strength: 1.5
  # `soft:` saturates once a text is positive, so that more praise does not pay.
  reward: soft:sentiment:positive + 0.3*coherence - 0.2*degenerate
  prompts: [demo:train/hard, demo:train/hard, demo:train/negative]
  steps: 50
  critic_steps: 45
  critic_target: goal
  critic_strength: 3
  samples_per_prompt: 4
  calibration_episodes: 64
  batch_size: 32
  max_new_tokens: 20
  ban_eos: true
  kl_coef: 0.043
  learning_rate: 4e-4
  critic_learning_rate: 7e-4
  lr_schedule: linear
