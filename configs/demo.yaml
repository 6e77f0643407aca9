# distilgpt2 learns to turn negative half-sentences positive, on a CPU.
# The classifier's probability saturates, so PPO learns from its logit.
# The other two parts keep the text readable.
reward: 1.5*logit:sentiment:positive + 0.8*coherence - 0.5*degenerate

train:
  model: distilbert/distilgpt2
  prompts: [demo:train/neutral, demo:train/negative, demo:train/negative]
  steps: 14
  critic_steps: 35
  samples_per_prompt: 4
  critic_target: goal
  critic_top_k: 40
  critic_strength: 3
  max_new_tokens: 20
  ban_eos: true
  # Together these hold the policy near 5 nats from the base model; a lower price or a constant rate lets KL reach 10.
  kl_coef: 0.16
  learning_rate: 7.5e-4
  critic_learning_rate: 1e-3
  lr_schedule: linear

# `make critic` goes on fitting the critic, into refit/.
fit-critic:
  prompts: demo:train/negative
  steps: 30
  samples_per_prompt: 4
  critic_target: goal
  critic_top_k: 40
  critic_strength: 4
  critic_learning_rate: 5e-4
  head_learning_rate: 5e-4
  lr_schedule: linear
  calibration_episodes: 32

decode:
  method: mcts
  prompts: demo:test/negative

compare:
  prompts: demo:test/negative
  limit: 64
  metrics: [goal_rate, perplexity, coherence, degenerate]
  baseline: PPO
  methods:
    - {name: base model, method: sample, top_p: 0.9, untrained: true}
    - {name: PPO, method: sample, top_p: 0.9}
    - {name: stepwise-value, method: stepwise-value}
    - {name: best-of-10 by critic, method: best-of-n, top_p: 0.9}
    - {name: best-of-10 by reward, method: best-of-n, top_p: 0.9, guide: reward}
    - {name: PPO-MCTS, method: mcts}
    - {name: guided, method: guided}
