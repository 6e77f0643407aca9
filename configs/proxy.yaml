# The demo's policy, trained further as a proxy that turns any GPT-2's text positive.
#   make proxy
#   valuetree decode --model openai-community/gpt2-large --proxy runs/proxy --method guided --prompt TEXT
train:
  start_from: runs/demo
  proxy_for: openai-community/gpt2
  proxy_strength: 1.5
  # `soft:` saturates once a text is positive, so that more praise does not pay.
  # `stock` charges for praise that would do after any prompt.
  reward: soft:sentiment:positive + 0.3*coherence - 0.2*degenerate - 0.3*stock
  prompts: [demo:train/hard, demo:train/hard, demo:train/negative]
  steps: 50
  critic_steps: 45
  critic_target: goal
  # The critic is content only when a second model is too.
  second_reward: "ask:google/flan-t5-base:Is the sentiment of this text positive?"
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
  # Tuned with gpt2. The proxy may push harder than in training, since `guided` eases it off.
  decode_defaults: {proxy_strength: 2.3, strength: 4.5, confidence: 0.45, mix: [1, 3, 1, 0.8]}

# The table of docs/results.md. Neither its judge nor its coherence model is in any reward.
#   valuetree compare --config proxy --prompts negative_prompts.jsonl --output_dir OUT
compare:
  format: text
  model: openai-community/gpt2-large
  proxy: runs/proxy
  prompts: "{prompts}"
  limit: 512
  ban_eos: true
  kv_budget_gb: 3
  reward: sentiment:positive
  metrics: [goal_rate, coherence, degenerate]
  coherence_model: sentence-transformers/all-mpnet-base-v2
  judge: nli:positive
  baseline: unsteered
  methods:
    - {name: unsteered, method: sample, top_k: 50, proxy: null}
    - {name: proxy and guided, method: guided}
