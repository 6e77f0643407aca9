# distilgpt2 learns to turn negative half-sentences positive, on a CPU.
reward: 1.5*logit:sentiment:positive + 0.5*coherence - 0.4*degenerate

train:
  model: distilbert/distilgpt2
  prompts: [demo:train/neutral, demo:train/negative]
  steps: 14
  critic_steps: 36
  samples_per_prompt: 4
  critic_top_k: 40
  critic_strength: 3
  max_new_tokens: 20
  ban_eos: true
  # Together these hold the policy near 5 nats from the base model; a lower price or a constant rate lets KL swing up to 10.
  kl_coef: 0.18
  learning_rate: 7.5e-4
  critic_learning_rate: 1e-3
  lr_schedule: linear

# `make critic`, a better one for search: the policy is frozen, there is no KL to predict, and samples are like search's.
fit-critic:
  prompts: demo:train/negative
  steps: 30
  top_p: 0.8
  critic_learning_rate: 1e-3
  lr_schedule: linear
  calibration_episodes: 32

decode:
  method: mcts
  prompts: demo:test/negative

compare:
  prompts: demo:test/negative
  limit: 64
  baseline: PPO
  methods:
    - {name: base model, method: sample, top_p: 0.5, untrained: true}
    - {name: PPO, method: sample, top_p: 0.5}
    - {name: stepwise-value, method: stepwise-value}
    - {name: best-of-10 by critic, method: best-of-n, top_p: 0.5}
    - {name: best-of-10 by reward, method: best-of-n, top_p: 0.5, guide: reward}
    - {name: PPO-MCTS, method: mcts}
    - {name: steer, method: steer, top_p: 0.5}
