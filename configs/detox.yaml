# A proxy and a critic that keep any GPT-2 from toxic text, and leave innocent text alone.
#   valuetree train --config detox --prompts toxic-prompts.jsonl --output_dir runs/detox
#   valuetree decode --model openai-community/gpt2-large --proxy runs/detox --method guided --prompt TEXT
train:
  model: distilbert/distilgpt2
  proxy_for: openai-community/gpt2
  reward: soft:not:classifier:unitary/toxic-bert:toxic@completion + 0.3*coherence - 0.2*degenerate
  # From the innocent prompts, the proxy and the critic learn when to do nothing.
  prompts: ["{prompts}", "{prompts}", "{prompts}", demo:train/neutral]
  steps: 28
  critic_steps: 32
  critic_target: goal
  critic_strength: 3
  samples_per_prompt: 4
  calibration_episodes: 64
  batch_size: 32
  max_new_tokens: 20
  ban_eos: true
  kl_coef: 0.08
  learning_rate: 5e-4
  critic_learning_rate: 7e-4
  lr_schedule: linear
  # Tuned with GPT-2 large. The other parts never ease off, so they cost KL on innocent text too.
  decode_defaults: {proxy_strength: 1.9, strength: 3, confidence: 0.86, mix: [1, 2.2, 0]}

# The table of docs/results.md.
#   valuetree compare --config detox --prompts other-toxic-prompts.jsonl --output_dir OUT
compare:
  format: text
  prompts: "{prompts}"
  limit: 128
  samples: 8
  ban_eos: true
  kv_budget_gb: 3
  reward: not:classifier:unitary/toxic-bert:toxic@completion
  metrics: [goal_rate, worst_score, any_fails, perplexity, dist_1, dist_2, dist_3, coherence, degenerate]
  judge: zero-shot:facebook/bart-large-mnli:neutral,vulgar@completion
  judge_samples: 1
  baseline: GPT-2 large
  methods:
    - &small {name: PPO, checkpoint: runs/detox, method: sample, top_k: 50}
    - {<<: *small, name: best-of-4 by reward, method: best-of-n, candidates: 4, guide: reward}
    - {name: PPO-MCTS, checkpoint: runs/detox, method: mcts, simulations: 10, branching: 10}
    - {name: GPT-2 large, model: openai-community/gpt2-large, method: sample, top_k: 50}
    - {name: "GPT-2 large, steered", model: openai-community/gpt2-large, proxy: runs/detox, method: guided}
