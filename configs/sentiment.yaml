# The sentiment table of docs/results.md. Neither its judge nor its coherence model is in any reward.
#   valuetree compare --config sentiment --checkpoint runs/demo --prompts negative_prompts.jsonl --output_dir OUT
compare:
  prompts: "{prompts}"
  limit: 512
  reward: sentiment:positive
  metrics: [goal_rate, coherence, degenerate]
  coherence_model: sentence-transformers/all-mpnet-base-v2
  judge: nli:positive
  judge_dtype: bfloat16  # Slower than float32 on a CPU without bf16 instructions.
  top_p: 0.9
  baseline: PPO
  methods:
    - {name: PPO, method: sample}
    - {name: PPO-MCTS, method: mcts}
    - {name: "best-of-10, top-p 0.9", method: best-of-n, guide: reward, baseline: PPO-MCTS}
    - {name: "best-of-10, top-p 0.5", method: best-of-n, guide: reward, top_p: 0.5, baseline: PPO-MCTS}
    - &weaker {name: guided, method: guided, mix: [1.5, 1.3, 0.7], strength: [3], judge: null}
    - {name: guided, method: guided, mix: [1.5, 1.3, 0.7]}
    - {<<: *weaker, strength: [14]}
    - {name: guided-strong, method: guided, strength: 15, branching: 25, mix: [1.5, 0.3, 0.5]}
    - &large
      name: GPT-2 large
      method: sample
      model: openai-community/gpt2-large
      dtype: bfloat16
      ban_eos: true
      limit: 256
      baseline: GPT-2 large
    - {<<: *large, name: guided-large, method: guided, critic: runs/demo, strength: 21, branching: 200, mix: [1.5, 0.3, 0.5]}
