# distilgpt2 learns to turn negative half-sentences positive, on a CPU.
reward: sentiment:positive

train:
  model: distilbert/distilgpt2
  prompts: [demo:train/neutral, demo:train/negative]
  steps: 30
  max_new_tokens: 20
  ban_eos: true
  kl_coef: 0.15
